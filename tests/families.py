"""Tiny random models of many families, from transformers' own config classes."""

import torch
from transformers import AutoConfig

from deepcontrol.demo.tiny_model import SHAPE
from deepcontrol_models.loading import auto_class
from tests.support import make_model

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
QWEN_3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
GEMMA_4 = {
    "num_hidden_layers": 4,
    "layer_types": WINDOWED["layer_types"] * 2,
    "sliding_window": 9,
    "num_kv_shared_layers": 2,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 700,
    "final_logit_softcapping": 30.0,
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# For each family: whether the learner packs it, and how it differs from the tiny Llama.
FAMILIES = {
    "qwen3_5_text": (True, QWEN_3_5),
    "qwen3_5_moe": (True, QWEN_3_5 | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}),
    "qwen3_moe": (True, EXPERTS | {"num_experts": 4}),
    "gpt_oss": (
        True,
        WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32},
    ),
    "gemma3": (True, WINDOWED),
    "gemma4": (True, GEMMA_4),
    "olmo2": (True, {}),
    "lfm2": (True, {"layer_types": ["conv", "full_attention"]}),
    "bloom": (False, {}),
}
BATCHED = {"qwen3_moe", "gpt_oss", "gemma3", "gemma4", "olmo2"}  # by the transformers engine
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
TOWERS = {
    "qwen3_5_moe": QWEN_TOWER,
    "gemma3": TOWER,
    "gemma4": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
}


def make_family(folder, family):
    """Those in `TOWERS` get a vision tower, as their released checkpoints have."""
    shape = FAMILIES[family][1]
    if family not in TOWERS:
        return make_model(folder, family, **shape)
    text = SHAPE | shape | {"vocab_size": AutoConfig.from_pretrained(make_model(folder)).vocab_size}
    config = AutoConfig.for_model(family, text_config=text, vision_config=TOWERS[family])
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):  # An export that lost them would otherwise go unnoticed.
            buffer.fill_(0.7)
    model.save_pretrained(folder)
    return str(folder)
