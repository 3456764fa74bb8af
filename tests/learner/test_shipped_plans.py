"""The shipped configs' memory plans, against a trace of each model's real shape on fake tensors."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from transformers import AutoConfig, AutoModelForCausalLM

from deepcontrol.cluster.layout import plan_layout
from deepcontrol.shipped import find_config
from deepcontrol.training import check
from deepcontrol_core.config import load_settings
from deepcontrol_models.loading import build_empty
from learner.attention import Segments
from learner.memory import _layer_bytes
from learner.networks import PACKED
from learner.recurrent import restart_at_each_episode

QWEN_3_5_2B = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
QWEN_3_30B = {"num_hidden_layers": 48, "head_dim": 128}
# Each has its family, how its shape differs from that family's default, its billions of parameters, and the
# number and bytes of the GPUs that its config names.
SHIPPED = {
    "qwen3.5-2b": ("qwen3_5_text", QWEN_3_5_2B, 1.9, 1, 85e9),
    "qwen3.5-9b": ("qwen3_5_text", {}, 9.0, 8, 85e9),
    "qwen3-30b-a3b": ("qwen3_moe", QWEN_3_30B, 30.5, 8, 150e9),
}
LAYERS, PROMPT, EPISODE = 4, 128, 128  # Qwen3.5's layers repeat in fours.


def traced_bytes(config):
    """Returns what a layer keeps of a token for the backward pass, on a GPU's path in bfloat16.

    The pack repeats its prompt as often as it can before recurrent layers start to recompute.
    """
    lengths, sizes = [PROMPT, EPISODE, EPISODE], {}

    def note(tensor):
        sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    with FakeTensorMode(allow_non_fake_inputs=True):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation=PACKED)
        trunk, tokens = restart_at_each_episode(model).base_model, torch.zeros(1, sum(lengths)).long()
        with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            trunk(tokens, position_ids=tokens, segments=Segments(lengths, tokens.device), use_cache=False)
    weights = {weight.untyped_storage() for weight in model.parameters()}
    return sum(size for storage, size in sizes.items() if storage not in weights) / sum(lengths) / LAYERS


@pytest.mark.parametrize("name", SHIPPED)
def test_a_config_fits_the_gpus_that_it_names(name, tmp_path, monkeypatch):
    family, shape, billions, gpus, size = SHIPPED[name]
    (config := AutoConfig.for_model(family, **shape)).save_pretrained(tmp_path)
    assert (model := build_empty(config)).num_parameters() / 1e9 == pytest.approx(billions, abs=0.05)
    monkeypatch.setattr(check, "cluster_layout", lambda settings: plan_layout(settings, gpus, 64))
    monkeypatch.setattr(check, "smallest_gpu", lambda: size)
    layout, memory = check.layout_and_memory(load_settings(find_config(name), [f"model={tmp_path}"]))
    monkeypatch.setattr("learner.attention._has_flash_kernel", lambda value: True)
    traced = traced_bytes(AutoConfig.for_model(family, **shape | {"num_hidden_layers": LAYERS}))
    assert "WARNING" not in check.describe_layout(layout, memory) and not memory.why_not_packed
    assert traced <= _layer_bytes(model, 2) <= 1.3 * traced
