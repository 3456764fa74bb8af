"""Both real engines, against stock transformers, and their weight updates against the learner."""

import asyncio
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from torch.distributed import TCPStore
from transformers import AutoModelForCausalLM, AutoTokenizer

from actors.chat import Chat
from actors.engines.interface import EngineDiedError, EngineOptions, Sampling, start_engine
from actors.engines.transfer import Broadcast
from actors.gold import GoldScorer
from actors.worker import RolloutWorker
from deepcontrol_core.errors import TrainingError
from deepcontrol_core.records import Request
from deepcontrol_core.settings import ControlSettings, LearnerSettings, ProtocolSettings, Settings
from learner.learner import Learner
from learner.ranks import Ranks
from learner.shards import from_shard, to_shards
from tests.support import PROBE, QUESTION, make_batch, make_model

CONTEXT = list(range(30, 250))
VERSIONS = iter(range(1, 1000))


@pytest.fixture(scope="module")
def run():
    """One event loop for the module: vLLM's engine is bound to the first that uses it."""
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module", params=["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
def worker(request, tiny_model, run):
    if request.param == "vllm" and not find_spec("vllm") and not os.environ.get("CI"):
        pytest.skip("vLLM is not installed")
    on_gpu = request.param == "vllm" and torch.cuda.is_available()
    engine = start_engine(
        EngineOptions(request.param, tiny_model, 1024, "cuda" if on_gpu else "cpu", gpu_memory=0.1)
    )
    protocol = ProtocolSettings(kind="direct", max_turns=3, turn_tokens=12, episode_tokens=800)
    settings = Settings(tiny_model, dtype="float32", protocol=protocol, learner=LearnerSettings(lr=1e-2))
    yield RolloutWorker(
        settings, engine, Chat(AutoTokenizer.from_pretrained(tiny_model), protocol), None, None
    )
    engine.close()


@pytest.fixture
def learner(worker, run):
    """With the base weights, as the worker now has."""
    learner = Learner(worker.settings, Ranks())
    run(worker.load(learner.weights(next(VERSIONS), PROBE)))
    return learner


def stock_logprobs(model, context, continuation, temperature=1.0):
    logits = model(torch.tensor([context + continuation])).logits[0, len(context) - 1 : -1] / temperature
    return logits.log_softmax(-1)[range(len(continuation)), continuation].tolist()


def together(run, calls):
    async def gather():
        return await asyncio.gather(*calls)

    return run(gather())


def test_logprobs_equal_stock_transformers(worker, learner, tiny_model, run):
    stock = AutoModelForCausalLM.from_pretrained(tiny_model)
    contexts = [[*CONTEXT[:length], seed] for seed, length in enumerate([0, 5, 150, 150, 220])]
    for _ in range(2):  # the second round continues from the prefix cache
        calls = [worker.engine.generate(c, Sampling(7 + i, 0.7, seed=i)) for i, c in enumerate(contexts)]
        for context, result in zip(contexts, together(run, calls), strict=True):
            assert result.logprobs == pytest.approx(
                stock_logprobs(stock, context, result.tokens, 0.7), abs=1e-4
            )
            scores = run(worker.engine.score(context, result.tokens))
            assert scores == pytest.approx(stock_logprobs(stock, context, result.tokens), abs=1e-4)
            context += [*result.tokens, 9, 8, 7]


def test_seeds_repeat_and_greedy_is_the_stock_choice(worker, learner, tiny_model, run):
    first, again, other = together(
        run, [worker.engine.generate(CONTEXT, Sampling(9, seed=s)) for s in (1, 1, 2)]
    )
    assert first.tokens == again.tokens != other.tokens
    stock = AutoModelForCausalLM.from_pretrained(tiny_model).generate(
        torch.tensor([CONTEXT]), max_new_tokens=9
    )
    assert run(worker.engine.generate(CONTEXT, Sampling(9, 0.0))).tokens == stock[0, len(CONTEXT) :].tolist()


def test_generation_ends_on_the_token_that_straddles_the_stop(worker, learner, run):
    free = run(worker.engine.generate(CONTEXT, Sampling(200, seed=3)))
    pieces = [worker.chat.decode([token]) for token in free.tokens]
    last = next(i for i in range(9, 200) if len(pieces[i]) > 2 and (pieces[i - 1] + pieces[i]).isascii())
    stop = pieces[last - 1] + pieces[last][:-1]
    stopped = run(worker.engine.generate(CONTEXT, Sampling(200, seed=3, stop_strings=(stop,))))
    assert stopped.tokens == free.tokens[: last + 1]
    assert stopped.logprobs == pytest.approx(free.logprobs[: last + 1], abs=1e-4)
    by_token = run(
        worker.engine.generate(CONTEXT, Sampling(200, seed=3, stop_tokens=frozenset([free.tokens[4]])))
    )
    assert by_token.tokens == free.tokens[:5]


def test_a_weight_update_reaches_a_tied_head_and_every_ratio_is_one(worker, learner, run):
    assert learner.model.lm_head.weight is learner.model.model.embed_tokens.weight
    for _ in range(2):
        before = run(worker.engine.score(CONTEXT, [1, 2, 3]))
        requests = [Request(QUESTION, version=worker.version, seed=seed) for seed in range(4)]
        episodes = together(run, [worker.run(request) for request in requests])
        episodes[0].turns[-1].reward = 1.0
        metrics = learner.step(episodes)
        assert metrics["logprob_gap"] < 1e-4 and metrics["clip_fraction"] == 0
        run(worker.load(learner.weights(next(VERSIONS), PROBE)))
        assert run(worker.engine.score(CONTEXT, [1, 2, 3])) != pytest.approx(before, abs=1e-2)


def test_weights_come_by_broadcast_to_a_sleeping_engine(worker, learner, run):
    if worker.engine.__class__.__name__ == "VllmEngine" and torch.cuda.is_available():
        pytest.skip("this learner is on the CPU")
    listener = socket.create_server(("127.0.0.1", 0))
    meeting = listener.getsockname()
    store = TCPStore(*meeting, None, True, wait_for_workers=False, master_listen_fd=listener.detach())
    for key in ("first", "second"):
        before = run(worker.engine.score(CONTEXT, [1, 2, 3]))
        run(worker.sleep())
        learner.step(make_batch())
        header = learner.describe(next(VERSIONS), PROBE)
        broadcast = Broadcast(meeting, key, 2, header.shapes, "float32")
        with ThreadPoolExecutor() as thread:
            sending = thread.submit(learner.send, broadcast.send)
            run(worker.load(header, replace(broadcast, first_rank=1)))
            sending.result()
        assert run(worker.engine.score(CONTEXT, [1, 2, 3])) != pytest.approx(before, abs=1e-2)
        assert run(worker.run(Request(QUESTION, version=header.version))).turns
    assert store.num_keys()


def test_wrong_weights_are_caught_before_an_episode(worker, learner, run):
    old = learner.weights(0, PROBE)
    learner.step(make_batch())
    new = learner.weights(next(VERSIONS), PROBE)
    request = Request(QUESTION, version=new.version)
    with pytest.raises(TrainingError, match="was asked for"):
        run(worker.run(request))  # it missed the update
    tensors, name = from_shard(new.shards[0]), "model.layers.1.mlp.up_proj.weight"
    lacking = list(to_shards(item for item in tensors.items() if item[0] != name))
    stale = list(to_shards((tensors | {name: from_shard(old.shards[0])[name]}).items()))
    for shards, message in (lacking, f"lack {name}"), (stale, "not running the policy"):
        with pytest.raises(TrainingError, match=message):
            run(worker.load(replace(new, shards=shards)))
        with pytest.raises(TrainingError, match="was asked for"):
            run(worker.run(request))
    run(worker.load(new))
    assert run(worker.run(request)).turns


def test_running_episodes_finish_before_weights_change(worker, learner, run):
    request = Request(QUESTION, version=worker.version)
    alone = run(worker.run(request))
    learner.step(make_batch())
    during, _ = together(run, [worker.run(request), worker.load(learner.weights(next(VERSIONS), PROBE))])
    assert during.logprobs == pytest.approx(alone.logprobs, abs=1e-4)


def test_a_trace_is_decoded_before_the_gold_score(worker, learner, run):
    scorers = [
        GoldScorer(worker.engine, worker.chat, ["Tolvik", "x"], ControlSettings(trace_tokens=n))
        for n in (0, 6)
    ]
    plain, traced = (run(scorer.after(CONTEXT, "Hello")) for scorer in scorers)
    assert plain < 0 and traced < 0 and plain != traced


def test_an_engine_whose_process_is_killed_says_so(worker, run):
    """The last test of this worker."""
    if not hasattr(worker.engine, "llm"):
        pytest.skip("only vLLM has a process of its own")
    for process in worker.engine.llm.engine_core.resources.engine_manager.processes:
        process.kill()
    with pytest.raises(EngineDiedError):
        run(worker.engine.generate(CONTEXT, Sampling(500)))


@pytest.mark.parametrize(
    ("family", "shape"), [("qwen2", {}), ("qwen3", {}), ("mistral", {"sliding_window": 9})]
)
def test_the_transformers_engine_on_other_families(tmp_path, run, family, shape):
    model = make_model(tmp_path, family, **shape)
    engine = start_engine(EngineOptions("transformers", model, 1024))
    engine.cache.budget = 60_000  # so that requests queue and entries are evicted
    contexts = [CONTEXT[:length] for length in (3, 40, 60, 61)]
    for context, result in zip(
        contexts, together(run, [engine.generate(c, Sampling(12)) for c in contexts]), strict=True
    ):
        expected = stock_logprobs(AutoModelForCausalLM.from_pretrained(model), context, result.tokens)
        assert result.logprobs == pytest.approx(expected, abs=1e-4)
