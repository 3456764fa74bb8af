"""oneDNN's linear layers against torch's own. They are forced on, so that any processor tests them."""

import asyncio

import pytest
import torch

from actors.engines.interface import EngineOptions, Sampling
from actors.engines.transformers_engine import TransformersEngine
from deepcontrol_core import kernels
from deepcontrol_core.settings import LearnerSettings, Settings
from learner.learner import Learner
from learner.linear import OneDnnLinear, speed_up_training
from learner.ranks import Ranks
from tests.support import PROBE, make_batch, make_model

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    shape = {"hidden_size": 384, "intermediate_size": 512, "num_attention_heads": 12}
    return make_model(tmp_path_factory.mktemp("wide"), "qwen2", initializer_range=0.02, **shape)


@pytest.fixture
def use_onednn(monkeypatch):
    return lambda on: monkeypatch.setattr(kernels, "onednn_is_faster", lambda: on)


@pytest.mark.parametrize("shape", [(0,), (1,), (7,), (1, 0), (1, 33), (3, 5)], ids=str)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_layer_gives_the_plain_output_and_gradients(use_onednn, shape, frozen):
    use_onednn(True)
    layer, results = torch.nn.Linear(384, 512).requires_grad_(not frozen), []
    inputs = torch.randn(*shape, 768, requires_grad=True)
    upstream = torch.randn(*shape, 1024)[..., ::2]  # neither side is contiguous
    for _ in range(2):
        output = layer(inputs[..., ::2])
        wanted = [inputs, *(p for p in layer.parameters() if p.requires_grad)]
        results.append([output, *torch.autograd.grad(output, wanted, upstream)])
        speed_up_training(layer, torch.device("cpu"), torch.float32)
    assert isinstance(layer, OneDnnLinear)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"lora": 4}, {"recompute": True}], ids=str)
def test_a_step_is_the_same(use_onednn, wide_model, options):
    settings = Settings(wide_model, device="cpu", dtype="float32", learner=LearnerSettings(**options))
    metrics = []
    for on in (False, True):
        use_onednn(on)
        learner = Learner(settings, Ranks())
        assert any(isinstance(layer, OneDnnLinear) for layer in learner.model.modules()) == on
        metrics.append(learner.step(make_batch()))
    for name in ("grad_norm", "critic_grad_norm", "logprob_gap"):
        assert metrics[1][name] == pytest.approx(metrics[0][name], rel=1e-4)


def test_the_engine_samples_the_same(use_onednn, wide_model):
    results = []
    for on in (False, True):
        use_onednn(on)
        engine = TransformersEngine(EngineOptions("transformers", wide_model, 256))
        with torch.profiler.profile() as profile:
            engine.model.lm_head(torch.zeros(8, 384))
        assert any(event.name == "aten::mkldnn_linear" for event in profile.events()) == on
        results.append(asyncio.run(engine.generate(PROBE * 4, Sampling(9))))
    assert results[1].tokens == results[0].tokens
    assert results[1].logprobs == pytest.approx(results[0].logprobs, abs=1e-4)


@pytest.mark.parametrize(("device", "dtype"), [("cuda", torch.float32), ("cpu", torch.bfloat16)])
def test_gpus_and_half_precision_are_left_alone(use_onednn, device, dtype):
    use_onednn(True)
    assert kernels.layers_that_gain(torch.nn.Linear(384, 512), torch.device(device), dtype) == []
