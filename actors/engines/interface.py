"""What an episode needs from a language model: token ids in, token ids out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from deepcontrol_core.settings import Settings

if TYPE_CHECKING:
    from actors.engines.transfer import Parcel


def longest_context(settings: Settings) -> int:
    """Scoring adds a candidate passage, a trace and a forced answer to a full episode."""
    protocol = settings.protocol
    return protocol.episode_tokens + protocol.observation_tokens + settings.control.trace_tokens + 128


@dataclass(frozen=True)
class EngineOptions:
    kind: Literal["vllm", "transformers"]
    model: str
    max_tokens: int  # the longest sequence that it will be given
    device: str = "cpu"
    dtype: str = "float32"
    gpu_memory: float = 0.85
    deterministic: bool = False
    tensor_parallel: int = 1
    sleeps: bool = False
    reserved: float = 0  # bytes that come out of `gpu_memory`, for a learner on the same GPU


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    seed: int = 0
    stop_strings: tuple[str, ...] = ()  # the token that completes one is the last
    stop_tokens: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Generation:
    tokens: list[int]  # with the token that stopped it
    logprobs: list[float]  # under the distribution that was sampled, so after the temperature


class EngineDiedError(Exception):
    """The engine's own process is gone, and only a new engine can help."""


class Engine(Protocol):
    async def generate(self, context: Sequence[int], sampling: Sampling) -> Generation: ...

    async def score(self, context: Sequence[int], continuation: Sequence[int]) -> list[float]:
        """The log-probability of each token of `continuation`, at temperature 1."""

    async def load(self, parcel: Parcel) -> None:
        """Takes new weights and forgets its cache. Nothing may be in flight."""

    async def load_adapters(self, parcel: Parcel) -> None:
        """As `load`, for LoRA adapters beside its weights. Only the transformers engine is sent any."""

    async def sleep(self) -> None:
        """Gives up what memory it can, until the next `load`."""

    def close(self) -> None: ...


def start_engine(options: EngineOptions) -> Engine:
    if options.kind == "vllm":
        from actors.engines.vllm_engine import VllmEngine

        return VllmEngine(options)
    from actors.engines.transformers_engine import TransformersEngine

    return TransformersEngine(options)
