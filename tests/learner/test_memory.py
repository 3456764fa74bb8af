import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from deepcontrol.cluster.layout import plan_layout
from deepcontrol.training import check
from deepcontrol_core.config import load_settings
from deepcontrol_core.errors import UserError
from learner.learner import Learner
from learner.memory import _layer_bytes, plan_memory
from learner.packing import Pack
from learner.ranks import Ranks, transformer_layers
from learner.samples import Sample
from tests.support import make_model, make_trajectory

ROOM = 0.85 * 80e9


@pytest.fixture
def plan(tmp_path):
    """For Qwen2.5-7B's shape."""
    heads = {"num_attention_heads": 28, "num_key_value_heads": 4, "num_hidden_layers": 28}
    Qwen2Config(vocab_size=152064, hidden_size=3584, intermediate_size=18944, **heads).save_pretrained(
        tmp_path
    )
    base = [f"model={tmp_path}", "device=cuda", "dtype=bfloat16"]
    return lambda ranks, *overrides, room=ROOM: plan_memory(
        load_settings(None, [*base, *overrides]), ranks, room
    )


@pytest.mark.parametrize(
    ("ranks", "overrides"), [(8, []), (6, []), (1, ["learner.lora=32"]), (1, ["learner.offload=true"])]
)
def test_7b_ppo_fits_80_gb(plan, ranks, overrides):
    memory = plan(ranks, *overrides)
    assert memory.total <= ROOM
    assert memory.recomputed < 28
    assert memory.resident + memory.engine < ROOM


def test_only_what_memory_forces_is_recomputed(plan):
    assert plan(1).total > ROOM
    roomy, tight, tighter = (plan(8, room=room) for room in (200e9, 70e9, 50e9))
    assert (roomy.pack_tokens, roomy.recomputed) == (16384, 0)
    assert 0 < tight.recomputed < tighter.recomputed and tight.pack_tokens == 8192
    fixed = plan(8, "learner.pack_tokens=6000", "learner.recompute=false", room=50e9)
    assert (fixed.pack_tokens, fixed.recomputed) == (6000, 0)


def test_the_plan_is_made_for_the_clusters_gpus(plan, tmp_path, monkeypatch):
    def planned(gpus, size, *overrides):
        monkeypatch.setattr(check, "cluster_layout", lambda settings: plan_layout(settings, gpus, 8))
        monkeypatch.setattr(check, "smallest_gpu", lambda: size)
        layout, memory = check.layout_and_memory(load_settings(None, [f"model={tmp_path}", *overrides]))
        assert "WARNING" not in check.describe_layout(layout, memory)
        assert 0.85 * size - layout.engine.reserved > 16e9  # vLLM's share holds the weights.
        return layout.settings.rollout.sync

    assert planned(1, 85e9, "learner.lora=32") == "direct"
    assert planned(4, 48e9, "learner.lora=32") == "store"
    assert planned(5, 85e9) == "store"
    with pytest.raises(UserError, match=r"at least 2\d\d GB on each GPU.*learner.lora=16"):
        planned(1, 85e9)
    with pytest.raises(UserError, match=r"smallest has 24\. Set rollout\.colocate=false"):
        planned(2, 24e9, "learner.lora=32")


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_a_layers_estimate_is_near_what_it_keeps(tmp_path, family):
    def kept(layers):
        shape = {"num_hidden_layers": layers, "head_dim": 64, "num_attention_heads": 4}
        settings = load_settings(None, [f"model={make_model(tmp_path / str(layers), family, **shape)}"])
        learner, sizes = Learner(settings, Ranks()), {}
        weights = {weight.untyped_storage().data_ptr() for weight in learner.model.parameters()}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        pack = Pack([Sample.of(make_trajectory([("answer", 1, 1.0)], [5] * 200))], torch.device("cpu"))
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            _ = learner.policy.network(pack, 1.0)
        return sum(size for at, size in sizes.items() if at not in weights) / 200, learner.model

    (one, _), (two, model) = kept(1), kept(2)
    assert _layer_bytes(model, 4) == pytest.approx(two - one, rel=0.1)


def test_weights_that_are_stored_in_bfloat16_train_in_float32(tiny_model, tmp_path):
    AutoModelForCausalLM.from_pretrained(tiny_model, dtype="bfloat16").save_pretrained(tmp_path)
    learner = Learner(load_settings(None, [f"model={tmp_path}"]), Ranks("cpu", "bfloat16"))
    trained = [weight for each in learner.trainables.values() for weight in each.parameters.values()]
    assert {weight.dtype for weight in trained} == {torch.float32}
    assert learner.model.lm_head.weight is learner.model.get_input_embeddings().weight
    assert learner.step([make_trajectory([("answer", 2, 1.0)])])["grad_norm"] > 0


def test_a_cpu_keeps_its_packs_small_unless_told(plan):
    assert plan(8, "device=cpu", room=200e9).pack_tokens == 4096
    assert plan(8, "device=cpu", "learner.pack_tokens=6000", room=200e9).pack_tokens == 6000


def test_the_learner_follows_the_plan(tiny_model, monkeypatch):
    settings = load_settings(None, [f"model={tiny_model}"])
    assert not any(
        layer.gradient_checkpointing for layer in transformer_layers(Learner(settings, Ranks()).model)
    )
    monkeypatch.setattr("learner.learner.room_here", lambda *_: 1e6)
    assert all(layer.gradient_checkpointing for layer in transformer_layers(Learner(settings, Ranks()).model))


def test_a_step_of_small_packs_recomputes_nothing(tiny_model, monkeypatch):
    monkeypatch.setattr("learner.learner.room_here", lambda *_: 2e7)
    learner = Learner(load_settings(None, [f"model={tiny_model}"]), Ranks())
    for tokens, recomputes in ((10, False), (3000, True)):
        learner.step([make_trajectory([("answer", 2, 1.0)], observation=0, prompt=[5] * tokens)])
        assert transformer_layers(learner.model)[0].gradient_checkpointing == recomputes


def test_lora_has_learning_rates_of_its_own():
    assert load_settings(None, ["learner.lora=8"]).learner.lr == 1e-5
    assert load_settings(None, ["learner.lora=8", "learner.lr=5e-7"]).learner.lr == 5e-7
