"""Adapters reach the engine and the export, and the bfloat16 path computes the same attention."""

import asyncio

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.learning.local import start_worker
from deepcontrol_core.kernels import plain_attention
from deepcontrol_core.settings import LearnerSettings, Settings
from learner.learner import Learner
from learner.ranks import Ranks
from tests.support import PROBE, make_model

GRANITE = {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 96,
    "position_embedding_type": "rope",
}


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
        ("mixtral", {"num_local_experts": 4}),
        ("granitemoehybrid", GRANITE),
    ],
)
def test_the_engine_runs_every_adapter_that_the_learner_trains(tmp_path, family, shape):
    model = make_model(tmp_path, family, **shape)
    settings = Settings(model, device="cpu", dtype="float32", learner=LearnerSettings(lora=4))
    learner, worker = Learner(settings, Ranks()), start_worker(settings, None)
    before = learner.describe(0, PROBE).probe_logprobs
    torch.manual_seed(0)
    for name, parameter in learner.model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.02)
    assert learner.has_plain_adapters() == (family == "granitemoehybrid")

    async def load_each():  # A worker raises unless it reproduces the learner's log-probabilities.
        await worker.load(learner.weights(1, PROBE))
        if learner.has_plain_adapters():
            for weights in (
                learner.base_weights(PROBE),
                learner.adapters(2, PROBE),
                learner.adapters(3, PROBE),
            ):
                await worker.load(weights)
        return await worker.engine.score(PROBE[:1], PROBE[1:])

    after = asyncio.run(load_each())
    assert after == pytest.approx(learner.describe(0, PROBE).probe_logprobs, abs=1e-3)
    assert after != pytest.approx(before, abs=0.05)


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("new", [1, 5, 9])
def test_plain_attention_equals_the_fused_kernel(new, window):
    query, keys, values = torch.randn(1, 6, new, 8), torch.randn(1, 2, 9, 8), torch.randn(1, 2, 9, 8)
    mask = torch.ones(new, 9, dtype=torch.bool).tril(9 - new).triu(9 - new - (window or 9) + 1)
    expected = scaled_dot_product_attention(query, keys, values, mask, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(plain_attention(query, keys, values, 0.3, window), expected)
