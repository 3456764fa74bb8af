"""The CUDA paths. `make test-gpu` runs them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from deepcontrol_core.settings import LearnerSettings, Settings
from learner.attention import Segments, in_one_call, part_by_part
from learner.learner import Learner
from learner.ranks import Ranks
from retrieval_service.rankers.torch_search import TorchSearch
from tests.support import make_batch

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a GPU")]


@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"lora": 4}, {"critic": "shared"}], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-2), ("bfloat16", 0.1)])
def test_a_step_equals_the_cpus(tiny_model, options, dtype, tolerance):
    settings = Settings(tiny_model, learner=LearnerSettings(mini_batch=3, **options))
    expected = Learner(settings, Ranks()).step(make_batch())
    metrics = Learner(replace(settings, device="cuda", dtype=dtype), Ranks("cuda", dtype)).step(make_batch())
    for name in ("grad_norm", "entropy", "value_loss"):
        assert metrics[name] == pytest.approx(expected[name], rel=tolerance)


@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("lengths", [[70, 33, 200, 1], [0, 150, 9], [1]], ids=str)
def test_flash_attention_equals_the_plain_loop(lengths, window):
    torch.manual_seed(0)
    shapes = [(1, heads, sum(lengths), 64) for heads in (6, 2, 2)]
    tensors, results = [torch.randn(shape).bfloat16() for shape in shapes], []
    weights = torch.randn(shapes[0]).transpose(1, 2)
    for attend, device, dtype in (part_by_part, "cpu", torch.float64), (in_one_call, "cuda", torch.bfloat16):
        inputs = [tensor.to(device, dtype).requires_grad_() for tensor in tensors]
        output = attend(*inputs, Segments(lengths, torch.device(device)), 0.1, window)
        results.append([output, *torch.autograd.grad((output * weights.to(device)).sum(), inputs)])
    for expected, actual in zip(*results, strict=True):
        assert (actual.cpu() - expected).norm() <= 0.01 * expected.norm() + 1e-4


def test_exact_search_equals_numpys():
    vectors = np.random.default_rng(0).standard_normal((50_000, 64), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    scores, rows = TorchSearch(vectors, [f"cuda:{gpu}" for gpu in range(GPUS)])(vectors[:32], 5)
    assert rows[:, 0].tolist() == list(range(32))
    assert scores == pytest.approx(-np.sort(-vectors[:32] @ vectors.T)[:, :5], abs=2e-3)


@pytest.mark.parametrize(
    ("gpus", "overrides"),
    [
        (1, []),  # on every GPU, a sleeping engine and a rank, with CUDA IPC between them
        (1, ["learner.lora=8"]),
        (1, ["learner.offload=true"]),
        (1, ["train.max_staleness=1"]),
        (2, ["rollout.colocate=false"]),  # NCCL
        (3, ["rollout.tensor_parallel=2"]),
    ],
    ids=str,
)
def test_a_run_on_vllm_keeps_its_engines_in_step(ray_cluster, tmp_path, capsys, gpus, overrides):
    from deepcontrol.shipped import find_config
    from deepcontrol.training.run import train
    from deepcontrol_core.config import load_settings

    if gpus > GPUS:
        pytest.skip(f"needs {gpus} GPUs")
    on_gpu = "device=cuda", "dtype=bfloat16", "rollout.deterministic=false", "train.steps=3"
    rows = train(load_settings(find_config("smoke"), [*on_gpu, *overrides]), tmp_path).read_metrics()
    assert len(rows) == 3 and all(row["logprob_gap"] < 0.1 and row["searches"] > 0 for row in rows)
    messages = capsys.readouterr().err
    assert "on vllm" in messages and "object store" not in messages
