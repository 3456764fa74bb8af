"""The engine on vLLM."""

import asyncio
import os
import pickle
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from actors.engines.interface import Engine, EngineDiedError, EngineOptions, Generation, Sampling
from actors.engines.transfer import Parcel
from deepcontrol_core.errors import UserError

CPU_CACHE_GIB = 2
SEQUENCES = 512  # at once, on a GPU


class VllmEngine(Engine):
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
                **_gpu_memory(options),
                "enable_sleep_mode": options.sleeps,
                "max_num_seqs": SEQUENCES,
                "max_num_batched_tokens": 8192,
            }
        self.asleep = False
        self.llm = AsyncLLM.from_engine_args(
            AsyncEngineArgs(
                model=options.model,
                dtype=options.dtype,
                max_model_len=options.max_tokens,
                tensor_parallel_size=options.tensor_parallel,
                # Inside an actor it would otherwise ask Ray for GPUs again.
                distributed_executor_backend="mp" if options.tensor_parallel > 1 else None,
                language_model_only=True,
                enable_prefix_caching=True,
                logprobs_mode="processed_logprobs",
                generation_config="vllm",  # a model's own top-p or penalty would bias the samples
                worker_extension_cls="actors.engines.vllm_weights.WeightLoader",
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

    async def load(self, parcel: Parcel) -> None:
        with self._watching():
            if self.asleep:
                await self.llm.wake_up()
                self.asleep = False
            await self.llm.collective_rpc("load_policy", args=(pickle.dumps(parcel),))
        if await self.llm.reset_prefix_cache() is False:
            raise RuntimeError("vLLM kept its prefix cache, which was computed with the old weights.")

    async def load_adapters(self, parcel: Parcel) -> None:
        raise ValueError("vLLM takes merged weights, not adapters.")

    async def sleep(self) -> None:
        if not self.asleep:
            with self._watching():
                await self.llm.sleep()
            self.asleep = True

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


def _gpu_memory(options: EngineOptions) -> dict[str, float]:
    from transformers import AutoConfig
    from vllm.platforms import current_platform

    total = current_platform.get_device_total_memory()
    if (share := options.gpu_memory - options.reserved / total) <= 0:
        raise UserError(
            f"The learner keeps {options.reserved / 1e9:.0f} of this GPU's {total / 1e9:.0f} GB, which "
            "leaves vLLM nothing. Set learner.lora=16 or learner.offload=true, or add GPUs."
        )
    config = AutoConfig.from_pretrained(options.model).get_text_config()
    token = 2 * config.num_hidden_layers * config.hidden_size * 4  # keys and values, at their widest
    # A tiny model would fill its share with millions of blocks, which take a minute to set up.
    enough = SEQUENCES * options.max_tokens * token
    return {"gpu_memory_utilization": share} | (
        {"kv_cache_memory_bytes": enough} if enough < share * total / 10 else {}
    )
