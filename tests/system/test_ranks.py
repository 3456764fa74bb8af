import asyncio
from dataclasses import replace

import pytest
import ray
import torch

from deepcontrol_core.errors import ExtensionError
from deepcontrol_core.settings import LearnerSettings, Settings
from learner.actor import LearnerGroup
from learner.learner import Learner
from learner.ranks import Ranks
from learner.shards import from_shard
from tests.families import FAMILIES, make_family
from tests.support import PROBE, make_batch


def tensors(shards):
    return {name: tensor for shard in shards for name, tensor in from_shard(shard).items()}


@pytest.fixture(scope="module")
def two(ray_cluster, tiny_model):
    group = LearnerGroup("test", [{}, {}])
    asyncio.run(group.start(Settings(tiny_model, device="cpu", dtype="float32"), lambda: tiny_model))
    yield group
    for actor in group.actors:
        ray.kill(actor)


SEAMS = {"algorithm": "grpo", "advantage": "dr_grpo", "loss": "gspo", "average": "sequence"}
OPTIONS = [{}, {"offload": True}, {"lora": 4}, {"critic": "shared"}, SEAMS]


@pytest.mark.parametrize(
    ("family", "options"),
    [*((None, each) for each in OPTIONS), *((each, {}) for each in FAMILIES)],
    ids=str,
)
def test_two_ranks_give_one_ranks_update_and_share_its_checkpoints(
    two, tiny_model, tmp_path, family, options
):
    model = make_family(tmp_path, family) if family else tiny_model
    # The second mini-batch has one episode, so one rank has nothing of it.
    learner = LearnerSettings(lr=1e-4, critic_lr=1e-4, mini_batch=4, pack_tokens=60, **options)
    settings = Settings(model, device="cpu", dtype="float32", learner=learner)
    alone = replace(settings, learner=replace(learner, offload=False))
    one = Learner(alone, Ranks())

    def start_again(rank):
        rank.learner = Learner(settings, Ranks())

    async def scenario():
        await asyncio.gather(*(actor.__ray_call__.remote(start_again) for actor in two.actors))
        assert await two.call("step", make_batch()) == pytest.approx(
            one.step(make_batch()), abs=1e-5, rel=1e-3
        )
        saved = [shard async for shard in two.state()]
        torch.testing.assert_close(tensors(saved), tensors(one.state()), atol=1e-5, rtol=1e-3)

        resumed = Learner(alone, Ranks())
        for shard in saved:
            resumed.restore(shard)
        for shard in one.state():
            await two.call("restore", shard)
        expected = resumed.step(make_batch())
        assert await two.call("step", make_batch()) == pytest.approx(expected, abs=1e-5, rel=1e-3)
        ours, theirs = await two.stored("weights", 1, PROBE), resumed.weights(1, PROBE)
        assert ours.shapes == theirs.shapes
        assert ours.probe_logprobs == pytest.approx(theirs.probe_logprobs, abs=1e-4)
        torch.testing.assert_close(tensors(ours.shards), tensors(theirs.shards), atol=1e-5, rtol=1e-3)

    asyncio.run(scenario())


def test_a_loss_that_fails_on_one_rank_is_named_by_both_and_they_can_still_save(two, tiny_model):
    learner = LearnerSettings("grpo", loss="tests.extensions:loss_that_fails_on_long_turns", lr=0.1)
    settings = Settings(tiny_model, device="cpu", dtype="float32", learner=learner)

    def start_again(rank):
        rank.learner = Learner(settings, Ranks())

    async def scenario():
        await asyncio.gather(*(actor.__ray_call__.remote(start_again) for actor in two.actors))
        before = tensors([shard async for shard in two.state()])
        for call in [actor.call.remote("step", make_batch()) for actor in two.actors]:
            with pytest.raises(ExtensionError, match="long_turns returned NaN"):
                await call
        torch.testing.assert_close(tensors([shard async for shard in two.state()]), before, atol=0, rtol=0)

    asyncio.run(scenario())
