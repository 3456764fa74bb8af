"""Each family's round trip, against plain transformers with eager attention and one episode a pass."""

import asyncio
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from actors.engines.interface import Sampling
from benchmarks.learning.local import start_worker
from deepcontrol.runs.model_folder import check_model, export_model
from deepcontrol_core.settings import LearnerSettings, Settings
from deepcontrol_models.loading import auto_class
from learner.learner import Learner, policy_tensors
from learner.packing import Pack
from learner.probe import why_not_packed
from learner.ranks import Ranks
from learner.samples import Sample
from tests.families import FAMILIES, NATIVE, make_family
from tests.support import PROBE, make_batch

TRAINING = {
    "full PPO": LearnerSettings(lr=1e-3, recompute=True),
    "LoRA GRPO": LearnerSettings("grpo", lora=2, lr=1e-3),
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def settings(family, tmp_path_factory):
    return Settings(make_family(tmp_path_factory.mktemp(family), family), device="cpu", dtype="float32")


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def logprobs(model, tokens):
    tokens = torch.tensor(tokens).long()
    logits = model(tokens[None], use_cache=False).logits[0]
    return logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]


def test_gradients_equal_those_of_each_episode_alone(family, settings):
    learner, gradients = Learner(replace(settings, learner=LearnerSettings("grpo", kl=0)), Ranks()), []
    assert learner.is_packed == FAMILIES[family].is_packed
    learner.policy.update = lambda: gradients.extend(p.grad for p in learner.model.parameters())
    learner.imitate(make_batch(), 0.0)

    model, samples = plain(settings.model), [Sample.of(episode) for episode in make_batch()]
    loss = sum(-logprobs(model, x.tokens)[x.positions - 1][x.mask(slice(1))].sum() for x in samples)
    (loss / sum(len(x.positions) for x in samples)).backward()
    expected = [p.grad for p in model.parameters() if p.grad is not None]
    torch.testing.assert_close([g for g in gradients if g is not None], expected, atol=1e-4, rtol=1e-3)


def test_no_episode_influences_another_in_a_pack(family, settings):
    """A gradient is exactly zero where nothing flows, so rounding in bfloat16 can hide no leak."""
    learner = Learner(replace(settings, dtype="bfloat16"), Ranks(dtype="bfloat16"))
    pack = Pack([Sample.of(episode) for episode in make_batch()[:3]], torch.device("cpu"))
    if not FAMILIES[family].is_packed:
        with pytest.raises(ValueError, match="see each other"):
            learner.policy.network(pack, 1.0)
        assert learner.step(make_batch()[:2])["grad_norm"] > 0
        return
    embedded = []
    learner.model.get_input_embeddings().register_forward_hook(lambda *call: embedded.append(call[2]))
    with learner.ranks.autocast():
        output = learner.policy.network(pack, 1.0).logprobs
    middle = output.split([len(sample.positions) for sample in pack.samples])[1]
    (gradient,) = torch.autograd.grad(middle.sum(), embedded[0])
    assert [bool(part.any()) for part in gradient[0].split(pack.segments.lengths)] == [
        True,
        False,
        True,
        False,
    ]


@pytest.mark.parametrize("training", TRAINING)
def test_a_model_trains_resumes_reaches_the_engine_and_exports(family, settings, training, tmp_path):
    settings = replace(settings, learner=TRAINING[training])
    learner, resumed, worker = (
        Learner(settings, Ranks()),
        Learner(settings, Ranks()),
        start_worker(settings, None),
    )
    assert worker.engine.is_batched == FAMILIES[family].is_batched
    before, batch = learner.describe(0, PROBE).probe_logprobs, make_batch()[:2]
    learner.step(batch)
    for shard in learner.state():
        resumed.restore(shard)
    assert resumed.step(batch) == learner.step(batch)
    weights = resumed.weights(1, PROBE)
    assert weights.probe_logprobs != pytest.approx(before, abs=0.01)
    if not settings.learner.lora:  # `export` reads such a checkpoint without a learner.
        assert dict(policy_tensors(learner.state())).keys() == weights.shapes.keys()

    export_model(weights, settings, out := tmp_path / "export")
    check_model(out)
    _, report = auto_class(AutoConfig.from_pretrained(out)).from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    exported = plain(out)
    assert logprobs(exported, PROBE).tolist() == pytest.approx(weights.probe_logprobs, abs=1e-3)

    async def two_turns():
        # Loading raises unless the engine reproduces the learner's log-probabilities.
        await worker.load(resumed.adapters(1, PROBE) if resumed.has_plain_adapters() else weights)
        first = await worker.engine.generate(PROBE[:20], Sampling(3))
        context = PROBE[:20] + first.tokens + PROBE[20:30]
        return context, await asyncio.gather(
            *(worker.engine.generate(context, Sampling(3, seed=i)) for i in (1, 2))
        )

    context, turns = asyncio.run(two_turns())
    for turn in turns:
        assert turn.logprobs == pytest.approx(
            logprobs(exported, context + turn.tokens)[-3:].tolist(), abs=1e-3
        )

    for file in out.glob("*.safetensors"):  # A warm start comes back in this way.
        learner.adopt(np.fromfile(file, np.uint8))
    assert learner.describe(2, PROBE).probe_logprobs == pytest.approx(weights.probe_logprobs, abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "fields", "reason"),
    [
        ("qwen2", {}, None),
        ("gemma4_text", {"num_hidden_layers": 30}, None),  # Depth must not turn rounding into a failure.
        ("granitemoehybrid", {"layer_types": ["attention"] * 4}, None),
        ("mistral", {"sliding_window": 4096}, None),
        ("gemma2", {"attn_logit_softcapping": 50.0}, "off by"),
        ("llama4_text", {"attention_chunk_size": 8192}, "off by"),
    ],
)
def test_the_probe_sees_what_a_short_text_in_bfloat16_would_hide(kind, fields, reason):
    found = why_not_packed(AutoConfig.for_model(kind, dtype="bfloat16", **{"num_hidden_layers": 4} | fields))
    assert reason in found if reason else found is None


def test_the_probe_sees_the_faintest_leak(monkeypatch):
    def faintly_leaking(model):
        def mix(layer, inputs, output):
            return output + 1e-12 * output.roll(1, dims=1)

        model.model.layers[0].mlp.register_forward_hook(mix)

    monkeypatch.setattr("learner.probe.restart_at_each_episode", faintly_leaking)
    assert "leaked" in why_not_packed.__wrapped__(AutoConfig.for_model("llama", num_hidden_layers=1))


def test_the_table_in_the_docs_lists_what_is_tested():
    """The other tests of `FAMILIES` assert each of these cells."""
    rows = [
        [
            family.title,
            "Packed" if family.is_packed else "Alone",
            "Batched" if family.is_batched else "Alone",
            family.vllm_dtype or "Not tested",
            "Native" if family.template in NATIVE else "Tags",
        ]
        for family in FAMILIES.values()
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    assert table in (Path(__file__).parents[2] / "docs" / "models.md").read_text(), table
