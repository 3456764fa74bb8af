import math

import numpy as np
import pytest
import torch

from deepcontrol_core.settings import LearnerSettings
from learner import losses
from learner.advantages import gae, grpo, moments, sample_gae, whiten
from learner.samples import Sample
from tests.support import make_trajectory


def test_gae_by_hand():
    rewards, values = np.array([0, 0, 1.0]), np.array([0.5, 0.2, 0.4])
    assert gae(rewards, values, 1, 1) == pytest.approx([0.5, 0.8, 0.6])
    # The errors are -0.32, 0.16 and 0.6, and each step back multiplies by 0.45.
    assert gae(rewards, values, 0.9, 0.5) == pytest.approx([-0.1265, 0.43, 0.6])


def test_gae_agrees_with_rllib():
    from ray.rllib.utils.postprocessing.value_predictions import compute_value_targets

    rewards, values = np.random.default_rng(0).normal(size=(2, 40)).astype(np.float32)
    # RLlib wants one more row, for the state after the last token.
    ended = np.arange(41) == 40
    targets = compute_value_targets(
        np.append(values, 0), np.append(rewards, 0), ended, np.zeros(41), 0.97, 0.9
    )
    assert gae(rewards, values, 0.97, 0.9) + values == pytest.approx(targets[:-1], abs=1e-5)


def test_observations_do_not_change_advantages():
    turns, values = [("search", 3, 0.0), ("answer", 2, 1.0)], np.linspace(0, 1, 5, dtype=np.float32)
    short, long = (
        sample_gae(Sample.of(make_trajectory(turns, observation=n)), values, 1, 0.95) for n in (0, 500)
    )
    assert short.tolist() == long.tolist()
    assert short[0] == pytest.approx(0.25 * (1 + 0.95 + 0.95**2 + 0.95**3))


def test_overruled_turns_are_outside_the_main_chain():
    turns = [("search", 1, 0), ("answer", 2, 0.1, "continue"), ("search", 1, 0, "stop"), ("answer", 1, 1.0)]
    sample = Sample.of(make_trajectory(turns))
    values = np.array([0.5, 0.3, 0.3, 9, 0.6], np.float32)
    assert sample.mask().tolist() == [True, True, True, False, True]
    assert sample_gae(sample, values, 1, 1) == pytest.approx([0.5, -0.2, -0.2, 0, 0.4])
    assert sample_gae(sample, values, 1, 0)[0] == pytest.approx(0.6 - 0.5)  # the next value skips both


def test_whitening():
    values = np.array([1, 2, 3.0], np.float32)
    assert whiten(values, moments(values)) == pytest.approx([-math.sqrt(1.5), 0, math.sqrt(1.5)])


def test_groups_with_equal_rewards_have_no_advantage():
    rewards = [(0, 1.0), (1, 0.1), (0, 0.0), (1, 0.1), (1, 0.1), (2, 0.7)]
    samples = [Sample.of(make_trajectory([("answer", 2, r)], group=g)) for g, r in rewards]
    assert [a.tolist() for a in grpo(samples, LearnerSettings())] == [
        [1, 1],
        [0, 0],
        [-1, -1],
        [0, 0],
        [0, 0],
        [0, 0],
    ]


def test_policy_loss_by_hand():
    logprobs = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    loss = losses.policy_loss(logprobs, torch.zeros(5), torch.tensor([1, -1, 1, -1, 2.0]), clip=0.2)
    assert loss.tolist() == pytest.approx([-1.2, 1.5, -0.5, 0.8, -2.2])
    loss.sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([0, 1.5, -0.5, 0, -2.2])


def test_value_loss_by_hand():
    values, returns = torch.tensor([0.2, 0.9, 0.9]), torch.tensor([1, 1, 0.0])
    assert losses.value_loss(values, torch.zeros(3), returns, 0.5).tolist() == pytest.approx(
        [0.32, 0.125, 0.405]
    )


def test_kl_entropy_and_engine_weight_by_hand():
    half, quarter = torch.tensor([0.5]).log(), torch.tensor([0.25]).log()
    assert losses.kl_divergence(quarter, half).item() == pytest.approx(1 - math.log(2))
    assert losses.kl_divergence(half, half).item() == 0
    assert losses.engine_weight(quarter, half, 2).item() == pytest.approx(0.5)
    assert losses.engine_weight(half, 3 * half, 2).item() == 2
    logprobs, entropy = losses.logprobs_and_entropy(torch.tensor([[1, 1, 4.0]]).log(), torch.tensor([2]), 2)
    assert (logprobs.item(), entropy.item()) == pytest.approx((math.log(0.5), 1.5 * math.log(2)))
