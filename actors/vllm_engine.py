"""The engine on vLLM."""

import asyncio
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from actors.engine import EngineDiedError, EngineOptions, Generation, Sampling

CPU_CACHE_GIB = 2


class VllmEngine:
    def __init__(self, options: EngineOptions) -> None:
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", str(CPU_CACHE_GIB))
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        # Only whole blocks are cached, and each scored token recomputes the rest; the CPU's default is 128.
        tuning: dict[str, Any] = {"enforce_eager": True, "block_size": 32}
        if options.device == "cuda":  # outside its own server, vLLM falls back to small batches
            tuning = {
                "gpu_memory_utilization": options.gpu_memory,
                "max_num_seqs": 512,
                "max_num_batched_tokens": 8192,
            }
        self.llm = AsyncLLM.from_engine_args(
            AsyncEngineArgs(
                model=options.model,
                dtype=options.dtype,
                max_model_len=options.max_tokens,
                enable_prefix_caching=True,
                logprobs_mode="processed_logprobs",
                generation_config="vllm",  # a model's own top-p or penalty would bias the samples
                worker_extension_cls=f"{__name__}.WeightLoader",
                disable_log_stats=True,
                use_tqdm_on_load=False,
                **tuning,
            )
        )

    async def generate(self, context: Sequence[int], sampling: Sampling) -> Generation:
        result = await self._complete(
            context,
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            seed=sampling.seed,
            stop=list(sampling.stop_strings),
            stop_token_ids=list(sampling.stop_tokens),
            ignore_eos=True,
            skip_special_tokens=False,
            spaces_between_special_tokens=False,
            logprobs=0,
        )
        output = result.outputs[0]
        tokens = list(output.token_ids)
        return Generation(
            tokens, [at[token].logprob for token, at in zip(tokens, output.logprobs, strict=True)]
        )

    async def score(self, context: Sequence[int], continuation: Sequence[int]) -> list[float]:
        if len(context) < len(continuation):  # there is little to find in the cache
            result = await self._complete([*context, *continuation], max_tokens=1, prompt_logprobs=0)
            positions = result.prompt_logprobs[len(context) :]
            return [at[token].logprob for token, at in zip(continuation, positions, strict=True)]

        # `prompt_logprobs` would bypass the prefix cache; a one-token request for each position reads it.
        async def at(position: int) -> float:
            token = continuation[position]
            result = await self._complete(
                [*context, *continuation[:position]],
                max_tokens=1,
                logprob_token_ids=[token],
                detokenize=False,
            )
            return result.outputs[0].logprobs[0][token].logprob

        # The first request fills the cache that the others then share.
        return [await at(0), *await asyncio.gather(*map(at, range(1, len(continuation))))]

    async def load(self, files: Sequence[Path]) -> None:
        with self._watching():
            await self.llm.collective_rpc("load_policy", args=([str(file) for file in files],))
        if await self.llm.reset_prefix_cache() is False:
            raise RuntimeError("vLLM kept its prefix cache, which was computed with the old weights.")

    def close(self) -> None:
        self.llm.shutdown()

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.llm.errored:
                raise EngineDiedError from error
            raise

    async def _complete(self, context: Sequence[int], **parameters: Any) -> Any:
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        sampling = SamplingParams(output_kind=RequestOutputKind.FINAL_ONLY, **parameters)
        prompt = tokens_input(list(context))
        with self._watching():
            results = [result async for result in self.llm.generate(prompt, sampling, uuid.uuid4().hex)]
        return results[-1]


class WeightLoader:
    """Mixed into vLLM's worker, so `self` is that worker."""

    def load_policy(self: Any, files: list[str]) -> None:
        from safetensors.torch import load_file

        def tensors() -> Iterator[tuple[str, Any]]:
            for file in files:
                # The CPU build may keep what it is given, and the file is about to be deleted.
                yield from ((name, tensor.clone()) for name, tensor in load_file(file).items())

        self.reload_weights(weights_iterator=tensors())
        if self.device.type == "cpu" and self.model_config.hf_text_config.tie_word_embeddings:
            # The CPU build multiplies by a repacked copy of the head, and a reload skips it when it is tied.
            head = self.get_model().lm_head
            head.quant_method.process_weights_after_loading(head)
