"""The built-in advantage estimators, losses and averages, and a user's own."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from deepcontrol_core.errors import ExtensionError
from deepcontrol_core.settings import LearnerSettings, ProtocolSettings, Settings
from learner.advantages import estimate
from learner.learner import Learner
from learner.losses import Tokens
from learner.ranks import Ranks
from learner.samples import Sample
from learner.surrogate import Surrogate, labels
from tests.support import make_batch, make_trajectory


def advantages(name, rewards):
    samples = [Sample.of(make_trajectory([("answer", 2, reward)], group=group)) for group, reward in rewards]
    return [own[0] for own in estimate(samples, LearnerSettings("grpo", name)).values()]


def test_group_estimators_by_hand():
    rewards = [(0, 1.0), (1, 0.1), (0, 0.0), (1, 0.1), (1, 0.1), (0, 0.2), (2, 0.7)]
    assert advantages("dr_grpo", rewards) == pytest.approx([0.6, 0, -0.4, 0, 0, -0.2, 0])
    assert advantages("examples.advantage:rloo", rewards) == pytest.approx([0.9, 0, -0.6, 0, 0, -0.3, 0])
    deviation = math.sqrt((0.36 + 0.16 + 0.04) / 3)
    assert advantages("auto", rewards) == pytest.approx(np.array([0.6, 0, -0.4, 0, 0, -0.2, 0]) / deviation)


def test_gae_is_whitened_over_the_step():
    samples = [Sample.of(make_trajectory([("answer", 1, reward)])) for reward in (1.0, 0.0, 0.5)]
    for sample, value in zip(samples, (0.25, 0.25, 0.25), strict=True):
        sample.values = np.array([value], np.float32)
    found = np.concatenate(list(estimate(samples, LearnerSettings()).values()))
    assert found == pytest.approx([math.sqrt(1.5), -math.sqrt(1.5), 0])


def loss_and_gradient(name, ratios, advantages, sequence=(), turn=(), **options):
    """Every token's new probability is 1/e, and its old one follows from its ratio."""
    logprobs = torch.full([len(ratios)], -1.0, requires_grad=True)
    old, places = -1 - torch.tensor(ratios).log(), (torch.tensor(sequence), torch.tensor(turn))
    tokens = Tokens(logprobs, old, torch.zeros(len(ratios)), torch.tensor(advantages), *places)
    loss = Surrogate(LearnerSettings(loss=name, **options)).checked(tokens)
    loss.sum().backward()
    return pytest.approx(loss.tolist()), pytest.approx(logprobs.grad.tolist())


def test_a_separate_upper_clip_by_hand():
    loss, gradient = loss_and_gradient("ppo", [1.25, 1.5, 0.75], [1, 1, -1.0], clip_high=0.28)
    assert (loss, gradient) == ([-1.25, -1.28, 0.8], [-1.25, 0, 0])


@pytest.mark.parametrize(("name", "label"), [("gspo", "sequence"), ("examples.loss:clip_turns", "turn")])
def test_one_ratio_for_several_tokens_by_hand(name, label):
    # The geometric means are 1.1, which stands though both its ratios are out of range, and 2, which is cut.
    loss, gradient = loss_and_gradient(name, [2.2, 0.55, 4, 1], [2, 2, 1, 1.0], **{label: [0, 0, 2, 2]})
    assert (loss, gradient) == ([-2.2, -2.2, -1.2, -1.2], [-2.2, -2.2, 0, 0])


def test_cispo_by_hand():
    loss, gradient = loss_and_gradient("cispo", [3, 0.5, 1.5], [1, -2, 1.0], clip_high=1.0)
    assert (loss, gradient) == ([2, -1, 1.5], [-2, 1, -1.5])


def test_an_overruled_turn_is_a_sequence_of_its_own():
    turns = [("search", 1, 0), ("answer", 2, 0.1, "continue"), ("search", 2, 0, "stop"), ("answer", 1, 1.0)]
    samples = [Sample.of(make_trajectory(script)) for script in ([("answer", 2, 0)], turns)]
    sequence, turn = labels(samples, torch.device("cpu"))
    assert (sequence.tolist(), turn.tolist()) == ([0, 0, 2, 3, 3, 5, 5, 2], [0, 0, 2, 3, 3, 5, 5, 7])


def make_learner(model, **options):
    settings = LearnerSettings(**{"algorithm": "grpo", "kl": 0, "max_engine_weight": 1} | options)
    return Learner(Settings(model, learner=settings, protocol=ProtocolSettings(episode_tokens=50)), Ranks())


@pytest.mark.parametrize(
    ("average", "short", "long"),
    [("token", 1 / 4, 1 / 4), ("sequence", 1 / 2, 1 / 6), ("constant", 0.01, 0.01)],
)
def test_averages_by_hand(tiny_model, average, short, long):
    learner, gradients = make_learner(tiny_model, average=average, entropy=0), []

    def watch(network, inputs, output):
        output.logprobs.register_hook(gradients.append)

    learner.policy.network.register_forward_hook(watch)
    batch = [make_trajectory([("answer", 3, 0.0)]), make_trajectory([("answer", 1, 1.0)])]
    learner.step([replace(episode, logprobs=episode.logprobs * 9) for episode in batch])
    assert torch.cat(gradients).tolist() == pytest.approx([long, long, long, -short])


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "gspo", "average": "sequence"},
        {"loss": "cispo", "advantage": "dr_grpo", "average": "constant"},
        {"loss": "examples.loss:clip_turns", "advantage": "examples.advantage:rloo"},
        {"loss": "gspo", "algorithm": "ppo"},
    ],
    ids=str,
)
def test_packing_does_not_change_the_update(tiny_model, options):
    def step(pack_tokens):
        learner = make_learner(
            tiny_model, epochs=2, mini_batch=3, imitation=0, pack_tokens=pack_tokens, **options
        )
        learner.policy.optimiser = torch.optim.SGD(learner.policy.parameters.values(), 0.1)
        return learner.step(make_batch()), learner.policy.parameters

    (together, weights), (apart, other_weights) = step(4096), step(1)
    assert together == pytest.approx(apart, rel=1e-3, abs=1e-6) and together["grad_norm"] > 0
    torch.testing.assert_close(weights, other_weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"loss": "tests.extensions:raises"},
            r"learner.loss: tests.extensions:raises raised KeyError at .*:9",
        ),
        ({"loss": "tests.extensions:loss_that_fails_on_long_turns"}, "long_turns returned NaN"),
        (
            {"advantage": "tests.extensions:nan_advantages"},
            "learner.advantage: .*nan_advantages returned NaN",
        ),
    ],
)
def test_a_function_that_fails_in_a_step_is_named_and_changes_no_weight(tiny_model, options, message):
    learner = make_learner(tiny_model, pack_tokens=1, lr=0.1, **options)
    before = [shard.tobytes() for shard in learner.state()]
    with pytest.raises(ExtensionError, match=message):
        learner.step(make_batch())
    assert [shard.tobytes() for shard in learner.state()] == before
    assert all(parameter.grad is None for parameter in learner.policy.parameters.values())


def test_scheduled_values_act_as_the_settings_do(tiny_model):
    values = {"lr": 1e-2, "critic_lr": 3e-3, "entropy": 0.5}
    fixed = make_learner(tiny_model, algorithm="ppo", **values)
    scheduled = make_learner(tiny_model, algorithm="ppo", schedules=dict.fromkeys(values, ((0, 1), (1, 0))))
    assert scheduled.step(make_batch(), values) == fixed.step(make_batch())
    assert [shard.tobytes() for shard in scheduled.state()] == [shard.tobytes() for shard in fixed.state()]
