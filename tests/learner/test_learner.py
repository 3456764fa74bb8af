"""The lean learner against PPO written the plain way: one episode at a time, stock attention, every pass."""

from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from deepcontrol_core.settings import LearnerSettings, RolloutSettings, Settings
from learner import losses
from learner.advantages import sample_gae
from learner.learner import Learner
from learner.packing import Pack, plan_packs
from learner.ranks import Ranks
from learner.samples import Sample
from learner.shards import from_shard, to_shards
from tests.support import PROBE, make_batch, make_model, make_trajectory

SHAPES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": False},
    "qwen3": {},
    "mistral": {"sliding_window": 9},
}
TEMPERATURE = 0.8


def plain_step(model, trajectories, s, perturb):
    """Returns each update's gradients, for the critic and then the policy. SGD keeps the comparison sharp."""
    policy, reference, critic = (AutoModelForCausalLM.from_pretrained(model) for _ in range(3))
    head = torch.nn.Linear(policy.config.hidden_size, 1)
    if s.lora:
        config = peft.LoraConfig(r=s.lora, lora_alpha=32, target_modules="all-linear")
        policy, critic = (
            peft.get_peft_model(network, config).get_base_model() for network in (policy, critic)
        )
    if s.critic == "shared":
        critic = policy
    perturb(head, policy, critic)
    samples = [Sample.of(trajectory) for trajectory in trajectories]

    def logprobs(network, sample):
        tokens = torch.tensor(sample.tokens).long()
        logits = network(tokens[None]).logits[0, sample.positions - 1] / TEMPERATURE
        distribution = torch.distributions.Categorical(logits=logits)
        return distribution.log_prob(tokens[sample.positions]), distribution.entropy()

    def values(sample):
        hidden = critic.model(torch.tensor(sample.tokens).long()[None]).last_hidden_state
        return head(hidden)[0, sample.positions - 1, 0]

    with torch.no_grad():
        old = {x: (logprobs(policy, x)[0], logprobs(reference, x)[0], values(x)) for x in samples}
    advantages = {x: torch.tensor(sample_gae(x, old[x][2].numpy(), s.gamma, s.lam)) for x in samples}
    trained = torch.cat([advantages[x][x.mask()] for x in samples])

    def critic_loss(x):
        return losses.value_loss(values(x), old[x][2], advantages[x] + old[x][2], s.value_clip)[
            x.mask()
        ].sum()

    def policy_loss(x):
        new, entropy = logprobs(policy, x)
        whitened = (advantages[x] - trained.mean()) / trained.std(correction=0)
        weight = (old[x][0] - torch.tensor(x.engine_logprobs)).exp().clamp(max=2)
        surrogate = weight * losses.policy_loss(new, old[x][0], whitened, s.clip)
        return (
            surrogate[x.mask()].sum()
            + (s.kl * losses.kl_divergence(new, old[x][1]) - s.entropy * entropy).sum()
        )

    gradients = []
    networks = (
        ([*critic.model.parameters(), *head.parameters()], critic_loss),
        ([*policy.parameters()], policy_loss),
    )
    if s.critic == "shared":
        networks = [([*policy.parameters(), *head.parameters()], lambda x: policy_loss(x) + critic_loss(x))]
    for parameters, loss in networks:
        parameters = [parameter for parameter in parameters if parameter.requires_grad]
        optimiser = torch.optim.SGD(parameters, s.lr)
        for start in [*range(0, len(samples), s.mini_batch)] * s.epochs:
            batch = samples[start : start + s.mini_batch]
            (sum(map(loss, batch)) / sum(len(x.positions) for x in batch)).backward()
            torch.nn.utils.clip_grad_norm_(parameters, s.max_grad_norm)
            gradients.append(torch.cat([p.grad.flatten() for p in parameters]))
            optimiser.step()
            optimiser.zero_grad()
    return gradients


VARIANTS = {
    "one pack": {},
    "small packs, recomputed": {"pack_tokens": 60, "recompute": True},
    "lora": {"lora": 4, "recompute": True},
    "value head": {"critic": "shared", "pack_tokens": 60},
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("family", SHAPES)
def test_packed_gradients_equal_plain_ones(tmp_path, monkeypatch, family, variant):
    monkeypatch.setattr("learner.attention.QUERY_BLOCK", 7)
    monkeypatch.setattr("learner.networks.SOFTMAX_ROWS", 5)
    model = make_model(tmp_path, family, **SHAPES[family])
    s = LearnerSettings(lr=0.1, mini_batch=3, epochs=2, lam=0.9, imitation=0, **VARIANTS[variant])
    learner = Learner(Settings(model, learner=s, rollout=RolloutSettings(temperature=TEMPERATURE)), Ranks())

    @torch.no_grad()
    def perturb(head, *networks):
        """Gives the values and the KL something to be."""
        head.weight.copy_(torch.linspace(-0.1, 0.1, head.in_features))
        head.bias.zero_()
        for network in dict.fromkeys(networks):
            generator = torch.Generator().manual_seed(0)
            for parameter in (p for p in network.base_model.parameters() if p.requires_grad):
                noise = 0.01 * torch.randn(parameter.shape, generator=generator)
                parameter.copy_(noise if s.lora else parameter + noise)

    critic = learner.trainables.get("critic", learner.policy).network
    perturb(critic.head, learner.model, getattr(critic, "trunk", learner.model))
    gradients = []
    for trainable in learner.trainables.values():
        parameters = list(trainable.parameters.values())
        trainable.optimiser = torch.optim.SGD(parameters, s.lr)
        trainable.optimiser.register_step_pre_hook(
            lambda *_, parameters=parameters: gradients.append(
                torch.cat([p.grad.flatten() for p in parameters])
            )
        )
    metrics = learner.step(make_batch())

    assert metrics["clip_fraction"] > 0, "the updates must be large enough to tell old from new"
    for ours, plain in zip(gradients, plain_step(model, make_batch(), s, perturb), strict=True):
        torch.testing.assert_close(ours, plain, atol=1e-5, rtol=1e-3)


def test_packed_values_equal_unpacked_ones_and_the_prompt_is_computed_once(tiny_model):
    learner, samples = Learner(Settings(tiny_model), Ranks()), [Sample.of(t) for t in make_batch()]
    pack = Pack(samples, torch.device("cpu"))
    assert pack.segments.lengths[0] == 12
    assert pack.tokens.shape[1] == sum(len(sample.tokens) - 13 for sample in samples) + 12
    plain = AutoModelForCausalLM.from_pretrained(tiny_model)
    for sample, packed in pack.scatter(learner.policy.network(pack, 1.0)[0]).items():
        tokens = torch.tensor(sample.tokens).long()
        expected = (
            plain(tokens[None]).logits[0].log_softmax(-1)[sample.positions - 1, tokens[sample.positions]]
        )
        assert packed == pytest.approx(expected.tolist(), abs=1e-5)


def test_every_episode_is_in_one_pack_within_the_limit():
    rng = np.random.default_rng(0)
    for _ in range(100):
        lengths, limit, ranks = (
            rng.integers(1, 90, rng.integers(1, 30)),
            rng.integers(1, 200),
            rng.integers(1, 5),
        )
        samples = [Sample.of(make_trajectory([("answer", n, 0.0)])) for n in lengths]
        packs = plan_packs(samples, limit, ranks)
        assert len(packs) % ranks == 0
        assert sorted(id(sample) for pack in packs for sample in pack) == sorted(map(id, samples))
        assert all(len(pack) < 2 or Pack(pack, torch.device("cpu")).tokens.numel() <= limit for pack in packs)


def state(learner):
    return {name: tensor for shard in learner.state() for name, tensor in from_shard(shard).items()}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_restored_learner_takes_the_same_next_step(tiny_model, variant):
    settings = Settings(tiny_model, learner=LearnerSettings(lr=1e-2, critic_lr=1e-2, **VARIANTS[variant]))
    first, second = Learner(settings, Ranks()), Learner(settings, Ranks())
    first.step(make_batch())
    for shard in first.state():
        second.restore(shard)
    assert first.step(make_batch()) == second.step(make_batch())
    torch.testing.assert_close(state(first), state(second), atol=0, rtol=0)


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_a_step_makes_the_rewarded_episode_likelier(tiny_model, algorithm):
    learner = Learner(Settings(tiny_model, learner=LearnerSettings(algorithm, lr=1e-3)), Ranks())
    batch = [make_trajectory([("answer", 4, reward)], seed=seed) for seed, reward in enumerate([1.0, 0.0])]
    pack = Pack([Sample.of(trajectory) for trajectory in batch], torch.device("cpu"))
    before = learner.policy.network(pack, 1.0)[0]
    learner.step(batch)
    change = learner.policy.network(pack, 1.0)[0] - before
    assert change[:4].sum() > 0 > change[4:].sum()


@pytest.mark.parametrize(("reward", "is_taught"), [(1.0, True), (0.0, False)])
def test_a_guided_action_is_imitated_if_its_episode_went_well(tiny_model, reward, is_taught):
    # Alone in its group it has no advantage, so only imitation can move the policy.
    settings = LearnerSettings("grpo", lr=1e-3, entropy=0, weight_decay=0)
    learner = Learner(Settings(tiny_model, learner=settings), Ranks())
    episode = make_trajectory([("search", 2, 0.0), ("search", 2, 0.0, "stop"), ("answer", 3, reward)])
    episode.turns[-1].complied, episode.success = True, reward
    pack = Pack([Sample.of(episode, retold=True)], torch.device("cpu"))
    before = learner.policy.network(pack, 1.0).logprobs
    metrics = learner.step([episode])
    change = (learner.policy.network(pack, 1.0).logprobs - before)[2:]
    assert (change > 0).all() if is_taught else (change == 0).all()
    assert metrics["logprob_gap"] == pytest.approx((before[:2] + 6).abs().mean().item(), rel=1e-4)


def test_groups_with_equal_rewards_get_no_pass_and_the_gradient_is_the_same(tiny_model):
    rewards = {0: [1.0, 0.1], 1: [0.5, 0.5], 2: [0.1, 0.1]}
    batch = [
        make_trajectory([("search", 3, 0.0), ("answer", 2, reward)], group=group, seed=2 * group + index)
        for group, own in rewards.items()
        for index, reward in enumerate(own)
    ]

    def step(entropy):
        settings = LearnerSettings("grpo", kl=0, entropy=entropy)
        learner, passed = Learner(Settings(tiny_model, learner=settings), Ranks()), []
        learner.policy.network.register_forward_pre_hook(lambda _, inputs: passed.extend(inputs[0].samples))
        return learner.step(batch)["grad_norm"], len(passed)

    (lean, few), (plain, every) = step(entropy=0), step(entropy=1e-12)
    assert (few, every) == (2, 6) and lean == pytest.approx(plain, rel=1e-4) and lean > 0


def test_an_infinite_gradient_or_an_empty_batch_changes_nothing(tiny_model):
    learner = Learner(Settings(tiny_model), Ranks())
    before = state(learner)
    assert (
        learner.step([make_trajectory([("answer", 2, float("inf"))]), *make_batch()])["skipped_updates"] == 2
    )
    assert learner.step([make_trajectory([])])["skipped_updates"] == 1
    torch.testing.assert_close(state(learner), before, atol=0, rtol=0)


def test_a_warm_start_becomes_the_reference_and_the_critics_trunk(tiny_model):
    learner = Learner(Settings(tiny_model), Ranks())
    first, *_, last = [learner.imitate(make_batch(), 1e-2) for _ in range(5)]
    assert last < first - 0.5
    assert learner.step(make_batch())["kl"] > 0.01
    for shard in learner.weights(1, PROBE).shards:
        learner.adopt(shard)
    trunk = learner.trainables["critic"].network.trunk
    torch.testing.assert_close(trunk.state_dict(), learner.model.model.state_dict())
    assert learner.step(make_batch())["kl"] == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_lora_keeps_one_base_and_merges_into_a_plain_model(tiny_model, dtype):
    settings = Settings(tiny_model, dtype=dtype, learner=LearnerSettings(lora=4, lr=1e-2))
    learner = Learner(settings, Ranks(dtype=dtype))
    networks = [learner.reference, *(trainable.network for trainable in learner.trainables.values())]
    frozen = {id(p) for network in networks for p in network.parameters() if not p.requires_grad}
    assert frozen == set(map(id, learner.reference.parameters()))
    before = learner.weights(0, PROBE)
    for _ in range(3):
        learner.imitate(make_batch(), 1e-2)
    assert learner.step(make_batch())["kl"] > 0.01
    assert all("lora_" in name or "critic:head" in name for name in state(learner))
    assert {tensor.dtype for tensor in state(learner).values()} == {torch.float32}

    weights, plain = learner.weights(1, PROBE), AutoModelForCausalLM.from_pretrained(tiny_model)
    assert not plain.load_state_dict(from_shard(weights.shards[0]), strict=False).unexpected_keys
    logprobs = (
        plain(torch.tensor([PROBE])).logits[0].log_softmax(-1)[range(len(PROBE) - 1), PROBE[1:]].tolist()
    )
    tolerance = 1e-4 if dtype == "float32" else 0.1
    assert logprobs == pytest.approx(weights.probe_logprobs, abs=tolerance)
    assert logprobs != pytest.approx(before.probe_logprobs, abs=0.2)
    learner.adopt(weights.shards[0])
    assert learner.describe(2, PROBE).probe_logprobs == pytest.approx(logprobs, abs=tolerance)
    assert learner.step(make_batch())["kl"] == 0


def test_a_lora_change_too_small_for_bfloat16_survives_the_merge(tiny_model):
    learner = Learner(Settings(tiny_model, learner=LearnerSettings(lora=1)), Ranks(dtype="bfloat16"))
    layer, name = learner.model.model.layers[0].mlp.up_proj, "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(dict(learner.tensors())[name], layer.weight)
    torch.nn.init.constant_(layer.lora_A["default"].weight, 1 / 32)
    torch.nn.init.constant_(layer.lora_B["default"].weight, 2e-5)
    change = dict(learner.tensors())[name].float() - layer.weight
    assert change.mean().item() == pytest.approx(2e-5, rel=0.25)


def test_bfloat16_compute_keeps_float32_masters(tiny_model):
    settings = Settings(tiny_model, dtype="bfloat16")
    half, full = (
        Learner(settings, Ranks(dtype="bfloat16")),
        Learner(replace(settings, dtype="float32"), Ranks()),
    )
    assert half.step(make_batch())["grad_norm"] == pytest.approx(
        full.step(make_batch())["grad_norm"], rel=0.05
    )
    assert {tensor.dtype for tensor in state(half).values()} == {torch.float32}
    assert {tensor.dtype for tensor in from_shard(half.weights(1, PROBE).shards[0]).values()} == {
        torch.bfloat16
    }


def test_shards_stay_under_their_size(monkeypatch):
    monkeypatch.setattr("learner.shards.SHARD_BYTES", 100)
    shards = to_shards((name, torch.zeros(10)) for name in "abcde")
    assert [sorted(from_shard(shard)) for shard in shards] == [["a", "b"], ["c", "d"], ["e"]]
