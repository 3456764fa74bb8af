"""The engine on transformers, for machines where vLLM does not run.

Each forward pass takes the next tokens of every running request as one unpadded row, so requests join
and leave between passes, and a turn computes only what its episode's earlier turns have not.
A model that fails the probe for this runs one request at a time, with its own attention and cache.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain

import numpy as np
import psutil
import torch
from torch.utils.hooks import RemovableHandle
from transformers import AutoConfig

from actors.chat import load_tokenizer
from actors.engines.adapters import attach_adapters
from actors.engines.interface import EngineOptions, Generation, Sampling
from actors.engines.kv_cache import CACHED, Context, PrefixCache, as_tokens, empty_buffer
from actors.engines.own_cache import Reader, State, States
from actors.engines.probe import cache_abilities, why_not_batched
from actors.engines.transfer import Parcel
from deepcontrol_core.kernels import speed_up_inference
from deepcontrol_models.loading import load_model

PASS_TOKENS = 2048  # a pass admits no further request once it has this many
CACHE_SHARE = 0.12  # of the device's memory, for running requests and again for the prefix cache
WORTH_WAITING = 16  # tokens in common with a request that is about to compute them


@dataclass(eq=False)
class Job:
    tokens: list[int]  # the context, then what is scored or has been sampled
    start: int  # the context's length
    sampling: Sampling | None  # None scores
    done: asyncio.Future
    logprobs: list[float] = field(default_factory=list)
    context: Context = field(init=False)
    state: State = field(init=False)  # instead of `context`, for a model that runs with its own cache

    def __post_init__(self) -> None:
        self.reusable = as_tokens(self.tokens[: self.start - 1])  # the last one must run, to give logits
        if self.sampling:
            self.random = np.random.default_rng(self.sampling.seed)

    @property
    def temperature(self) -> float:
        return self.sampling.temperature if self.sampling else 1.0

    @property
    def unread(self) -> list[int]:
        return self.tokens[self.context.length : None if self.sampling else -1]


class TransformersEngine:
    def __init__(self, options: EngineOptions) -> None:
        self.tokenizer = load_tokenizer(options.model).backend_tokenizer
        config = AutoConfig.from_pretrained(options.model)
        self.is_batched = not why_not_batched(config)
        attention = CACHED if self.is_batched else None
        self.model = load_model(options.model, options.dtype, attention).to(options.device)
        speed_up_inference(self.model)
        decodes, resumes = (False, False) if self.is_batched else cache_abilities(config)
        self.reader = Reader(self.model, decodes)
        memory = torch.cuda.mem_get_info()[1] if options.device == "cuda" else psutil.virtual_memory().total
        # Rounding depends on what shares a pass and on what was cached; with no budget, nothing does.
        self.cache = PrefixCache(0 if options.deterministic else int(memory * CACHE_SHARE))
        self.states = States(self.cache.budget if resumes else 0)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._adapters: list[RemovableHandle] = []
        self.loop: asyncio.Task | None = None

    async def generate(self, context: Sequence[int], sampling: Sampling) -> Generation:
        job = await self._submit(list(context), len(context), sampling)
        return Generation(job.tokens[job.start :], job.logprobs)

    async def score(self, context: Sequence[int], continuation: Sequence[int]) -> list[float]:
        return (await self._submit([*context, *continuation], len(context), None)).logprobs

    async def load_adapters(self, parcel: Parcel) -> None:
        await self._forget_version()
        self._adapters = attach_adapters(self.model, parcel.open(self.model.device, 0))

    async def load(self, parcel: Parcel) -> None:
        await self._forget_version()
        with torch.no_grad():
            for name, tensor in parcel.open(self.model.device, 0):
                self.model.get_parameter(name).copy_(tensor)

    async def sleep(self) -> None:
        self.close()
        torch.cuda.empty_cache()

    def close(self) -> None:
        self.cache = PrefixCache(self.cache.budget)
        self.states = States(self.states.budget)

    async def _forget_version(self) -> None:
        if self.loop and not self.loop.done():
            await self.loop  # a cancelled request's last pass would put old keys back in the cache
        self.close()
        while self._adapters:
            self._adapters.pop().remove()

    async def _submit(self, tokens: list[int], start: int, sampling: Sampling | None) -> Job:
        job = Job(tokens, start, sampling, asyncio.get_running_loop().create_future())
        self.waiting.append(job)
        if self.loop is None or self.loop.done():
            self.loop = asyncio.create_task(self._run())
        await job.done
        return job

    async def _run(self) -> None:
        try:
            while self.waiting or self.running:
                # In a thread, so that episodes can talk to the retriever meanwhile.
                for job in await asyncio.to_thread(self._pass if self.is_batched else self._pass_alone):
                    self.running.remove(job)
                    if not job.done.done():
                        job.done.set_result(None)
                await asyncio.sleep(0)
        except Exception as error:
            for job in [*self.running, *self.waiting]:
                if not job.done.done():
                    job.done.set_exception(error)
            self.running.clear()
            self.waiting.clear()

    @torch.inference_mode()
    def _pass(self) -> list[Job]:
        """One forward pass; returns the jobs that it finished."""
        self._admit()
        jobs = self.running
        unread = [job.unread for job in jobs]
        counts = [len(tokens) for tokens in unread]
        wanted = [1 if job.sampling else len(job.tokens) - job.start for job in jobs]
        positions = [range(job.context.length, job.context.length + len(job.unread)) for job in jobs]
        keep = [range(end - n, end) for end, n in zip(accumulate(counts), wanted, strict=True)]
        ids, places, kept = (
            torch.from_numpy(np.fromiter(chain(*parts), np.int64)).to(self.model.device)
            for parts in (unread, positions, keep)
        )
        logits = self.model(
            input_ids=ids[None],
            position_ids=places[None],
            logits_to_keep=kept,
            use_cache=False,
            contexts=[job.context for job in jobs],
            counts=counts,
        ).logits[0]
        temperatures = np.repeat([job.temperature or 1 for job in jobs], wanted).astype(np.float32)
        logprobs = (logits.float().cpu() / torch.from_numpy(temperatures)[:, None]).log_softmax(-1).numpy()
        finished = []
        for job, count, n, end in zip(jobs, counts, wanted, accumulate(wanted), strict=True):
            job.context.length += count
            if is_over := self._advance(job, logprobs[end - n : end]) or job.done.cancelled():
                finished.append(job)
            if is_over or count > 1:  # others may be waiting for the context that it has just read
                self.cache.add(job.tokens, job.context)
        return finished

    @torch.inference_mode()
    def _pass_alone(self) -> list[Job]:
        """Runs one forward pass for the oldest job, and returns the job if that finished it."""
        if not self.running:
            self.running.append(job := self.waiting.popleft())
            job.state = self.states.longest(job.reusable)
        (job,) = self.running
        if job.sampling:
            logits = self.reader.read(job.tokens, job.state, 1)
        else:
            logits = self.reader.read(job.tokens[:-1], job.state, len(job.tokens) - job.start)
        is_over = self._advance(job, (logits.float().cpu() / (job.temperature or 1)).log_softmax(-1).numpy())
        if is_over and job.sampling:
            self.states.add(job.tokens, job.state)
        return [job] if is_over or job.done.cancelled() else []

    def _admit(self) -> None:
        tokens = len(self.running)
        held = sum(job.context.buffer.nbytes for job in self.running)
        coming = set()
        for job in list(self.waiting):
            if tokens >= PASS_TOKENS or held > self.cache.budget:
                break
            known = self.cache.longest(job.reusable)
            length = 0 if known is None else known.shape[-2]
            if len(job.reusable) >= length + WORTH_WAITING:
                if (start := job.reusable[: length + WORTH_WAITING]) in coming:
                    continue
                coming.add(start)
            capacity = len(job.tokens) + (job.sampling.max_tokens if job.sampling else 0)
            job.context = Context(empty_buffer(self.model, capacity), length)
            if known is not None:
                job.context.buffer[..., :length, :] = known
            self.waiting.remove(job)
            self.running.append(job)
            tokens += len(job.unread)
            held += job.context.buffer.nbytes

    def _advance(self, job: Job, logprobs: np.ndarray) -> bool:
        """Takes a pass's log-probabilities for one job; returns whether it is finished."""
        sampling = job.sampling
        if sampling is None:
            job.logprobs = logprobs[range(len(logprobs)), job.tokens[job.start :]].tolist()
            return True
        if sampling.temperature:
            cumulative = np.exp(logprobs[0]).cumsum(dtype=np.float64)
            token = int(cumulative.searchsorted(job.random.random() * cumulative[-1], side="right"))
        else:
            token = int(logprobs.argmax())
        job.tokens.append(token)
        job.logprobs.append(float(logprobs[0, token]))
        if token in sampling.stop_tokens or len(job.logprobs) >= sampling.max_tokens:
            return True
        span = min(len(job.logprobs), max(map(len, sampling.stop_strings), default=1))
        tail = self.tokenizer.decode(job.tokens[-span:], skip_special_tokens=False)
        return any(stop in tail for stop in sampling.stop_strings)
