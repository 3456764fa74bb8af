"""vLLM loads each family's export, and then follows the learner through updates."""

import asyncio
import os
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

from actors.engines.interface import EngineOptions, start_engine
from actors.worker import RolloutWorker
from deepcontrol.runs.model_folder import export_model
from deepcontrol_core.settings import LearnerSettings, Settings
from learner.learner import Learner
from learner.ranks import Ranks
from tests.families import FAMILIES, make_family
from tests.support import PROBE, make_batch

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(not find_spec("vllm") and not os.environ.get("CI"), reason="vLLM is not installed"),
]
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.06}


def gap(first, second):
    return np.abs(np.subtract(first, second)).mean()


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.vllm_dtype])
def test_vllm_agrees_with_the_learner(family, tmp_path):
    dtype = FAMILIES[family].vllm_dtype
    settings = Settings(make_family(tmp_path / "base", family), device="cpu", dtype=dtype)

    def trained(version, options):
        learner = Learner(replace(settings, learner=options), Ranks(dtype=dtype))
        learner.step(make_batch()[:2])
        return learner.weights(version, PROBE)

    full, lora = trained(1, LearnerSettings(lr=1e-2)), trained(2, LearnerSettings("grpo", lora=2, lr=1e-2))
    assert gap(full.probe_logprobs, lora.probe_logprobs) > 3 * TOLERANCE[dtype]
    export_model(full, settings, tmp_path / "export")

    async def follow():
        engine = start_engine(EngineOptions("vllm", str(tmp_path / "export"), 512, dtype=dtype))
        try:
            assert gap(await engine.score(PROBE[:1], PROBE[1:]), full.probe_logprobs) < TOLERANCE[dtype]
            worker = RolloutWorker(settings, engine, None, None, None)
            for weights in (lora, full):
                await worker.load(weights)
                ending = await engine.score(PROBE[:-16], PROBE[-16:])  # This one reads the prefix cache.
                assert gap(ending, weights.probe_logprobs[-16:]) < TOLERANCE[dtype]
        finally:
            engine.close()

    asyncio.run(follow())
