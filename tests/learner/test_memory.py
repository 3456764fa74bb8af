import pytest
from transformers import Qwen2Config

from deepcontrol_core.config import load_settings
from learner.learner import Learner
from learner.memory import plan_memory
from learner.ranks import Ranks, transformer_layers
from tests.support import make_trajectory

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
