"""Tiny random models of many families, from transformers' own config classes."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoTokenizer

from deepcontrol.demo.tiny_model import SHAPE
from deepcontrol_models.loading import auto_class
from tests.support import make_model

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
QWEN_3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,  # vLLM's CPU kernel takes no small one.
    "linear_value_head_dim": 128,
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


class Family(NamedTuple):
    title: str
    shape: dict  # how it differs from the tiny Llama
    template: str | None  # TRL's name for its chat template
    is_packed: bool = True  # by the learner
    is_batched: bool = True  # by the transformers engine
    vllm_dtype: str | None = "float32"  # in which vLLM's CPU build is tested on it, if at all


QWEN_3_5_MOE = QWEN_3_5 | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
GPT_OSS = WINDOWED | {
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "intermediate_size": 32,
    "tie_word_embeddings": False,
}
FAMILIES = {
    "qwen3_5_text": Family("Qwen3.5, text only", QWEN_3_5, "qwen3_5_think", True, False, "bfloat16"),
    "qwen3_5_moe": Family("Qwen3.5 MoE, with vision", QWEN_3_5_MOE, "qwen3_6", True, False, "bfloat16"),
    "qwen3_moe": Family("Qwen3 MoE", EXPERTS | {"num_experts": 4}, "qwen3"),
    "gpt_oss": Family("gpt-oss", GPT_OSS, "gptoss"),
    "gemma3": Family("Gemma 3, with vision", WINDOWED, "gemma3"),
    "gemma4": Family("Gemma 4, with vision", GEMMA_4, "gemma4_v10"),
    "olmo2": Family("OLMo 2", {}, None, vllm_dtype=None),
    "lfm2": Family("LFM2", {"layer_types": ["conv", "full_attention"]}, "lfm2", True, False, None),
    "bloom": Family("BLOOM", {}, None, False, False, None),
}
NATIVE = {"qwen3_5_think", "qwen3_6", "qwen3", "gptoss", "gemma4_v10"}  # templates whose tool calls are used
TURN_ENDS = ("<|im_end|>", "<|return|>", "<turn|>", "<end_of_turn>")
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
TOWERS = {
    "qwen3_5_moe": QWEN_TOWER,
    "gemma3": TOWER,
    "gemma4": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
}


def make_family(folder, family):
    """Those in `TOWERS` get a vision tower, as their released checkpoints have."""
    shape = FAMILIES[family].shape
    if family not in TOWERS:
        return make_model(folder, family, **shape)
    text = SHAPE | shape | {"vocab_size": AutoConfig.from_pretrained(make_model(folder)).vocab_size}
    config = AutoConfig.for_model(
        family, text_config=text, vision_config=TOWERS[family], tie_word_embeddings=True
    )
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):  # An export that lost them would otherwise go unnoticed.
            buffer.fill_(0.7)
    model.save_pretrained(folder)
    return str(folder)


def tokenizer_with(template, model):
    """Returns the model's tokenizer with one of the templates that TRL ships, and its markers as tokens."""
    if template is None:
        return AutoTokenizer.from_pretrained(model)
    text = Path(find_spec("trl").origin).with_name("chat_templates").joinpath(f"{template}.jinja").read_text()
    tokenizer = AutoTokenizer.from_pretrained(model, chat_template=text)
    tokenizer.name_or_path = ""  # The tiny model's generation config names another stop token.
    markers = list(dict.fromkeys(re.findall(r'<\|[\w"]+\|?>|<\w+\|>|<\w+_of_turn>', text)))
    end = next(marker for marker in TURN_ENDS if marker in markers)
    tokenizer.add_special_tokens({"eos_token": end, "bos_token": "<bos>", "extra_special_tokens": markers})
    return tokenizer
