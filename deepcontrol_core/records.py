"""The records that cross between the driver, the rollout workers and the learner. Read this first."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

ActionKind = Literal["search", "expand", "tool", "answer", "malformed"]
EndReason = Literal[
    "answered", "turn_limit", "token_limit", "prompt_too_long", "retrieval_failed", "reward_failed"
]
# A monitored episode is scored like a controlled one, but never steered.
Mode = Literal["controlled", "monitored", "autonomous"]


@dataclass(frozen=True)
class Question:
    id: str  # as its file has it, so not unique across files
    question: str
    golden_answers: tuple[str, ...]
    data_source: str = ""
    supporting_ids: tuple[str, ...] = ()  # corpus ids of the passages that answer it, where known


@dataclass(frozen=True)
class Request:
    """One episode to run."""

    question: Question
    mode: Mode = "autonomous"
    version: int = 0  # of the weights that must run it
    group: int = 0  # shared by the samples of one question in one step
    seed: int = 0
    greedy: bool = False


@dataclass(frozen=True)
class Guidance:
    kind: Literal["stop", "continue", "expand"]
    ids: tuple[int, ...] = ()  # for expand, as the agent knows them

    @property
    def overrules(self) -> bool:
        """Whether the action that it replies to is refused."""
        return self.kind != "expand"


@dataclass(frozen=True)
class Shown:
    """One item of an observation."""

    node: str
    title: str
    text: str  # as the agent saw it, so possibly cut
    number: int | None = None  # the id to expand it by, if it has one
    parent: int | None = None  # the number that was expanded to show it
    corpus_id: str | None = None  # passages only
    section: str = ""  # the headings above a passage, where they are known


@dataclass
class Turn:
    """What the policy sampled, `tokens[start:end]`, and what came of it."""

    start: int
    end: int
    text: str
    action: ActionKind
    argument: str = ""  # the query, the answer or the tool's name; for a malformed turn, what was wrong
    ids: tuple[int, ...] = ()  # what it asked to expand, or what its answer cites
    reply: str = ""
    shown: list[Shown] = field(default_factory=list)
    truncated: bool = False  # the observation was cut to its budget
    failed: bool = False  # a user's tool raised or ran out of time
    retrieval_seconds: float | None = None
    guidance: Guidance | None = None  # sent in the reply
    complied: bool | None = None  # with the previous turn's guidance, if there was any
    thought: int = 0  # tokens before its action; counted only where it complied
    reward: float = 0.0  # paid on its last token

    @property
    def overruled(self) -> bool:
        """The controller stopped this search or refused this answer."""
        return self.guidance is not None and self.guidance.overrules


@dataclass
class SearchStep:
    """From one search to the next search or answer. Scores are None in autonomous episodes."""

    query: str
    turns: list[int]  # indexes into `Trajectory.turns`: the search, then its expansions
    passages: list[str]  # node ids that the search retrieved
    corpus_ids: list[str]  # the same passages, as the corpus names them
    novelty: float | None = None
    gain: float = 0.0  # how far its observations raised the gold score, in nats a token
    gold_score: float | None = None  # after its last observation
    effectiveness: float | None = None
    utility: float | None = None
    # The passages that were tried out for expand guidance: corpus id, novelty and gain.
    candidates: list[tuple[str, float, float]] = field(default_factory=list)
    base_score: float = 0.0  # the gold score that their gains start from
    bridges: list[str] = field(default_factory=list)  # those of them that lead to the answer


@dataclass
class Trajectory:
    """A finished episode. The three arrays are aligned, and exactly what the engine saw."""

    request: Request
    tokens: np.ndarray  # int32 [T]
    sampled: np.ndarray  # bool [T]
    logprobs: np.ndarray  # float32 [T], the engine's; 0 where not sampled
    turns: list[Turn]
    steps: list[SearchStep]
    end: EndReason
    reward: float = 0.0  # of the outcome, without dense rewards and dead ends
    given: list[Shown] = field(default_factory=list)  # passages in the prompt, under the rag protocol
    # For each turn whose reply held expand guidance: the tokens of that reply without it.
    plain_replies: dict[int, list[int]] = field(default_factory=dict)
    retold: bool = False  # it is rewarded and trained as if there had been no guidance
    success: float = 0.0  # how far its guided actions deserve imitation, from 0 to 1
    parts: dict[str, float] = field(default_factory=dict)  # of `reward`, by name
    judged: float | None = None  # a judge's verdict on the answer: 1 or 0

    @property
    def failed(self) -> bool:
        """A service failed, so the episode says nothing about the policy and is never scored."""
        return self.end in ("retrieval_failed", "reward_failed")

    @property
    def answer(self) -> str | None:
        return self.turns[-1].argument if self.end == "answered" else None

    @property
    def shown(self) -> list[Shown]:
        """Every item that the agent saw, in its prompt and then in the replies."""
        return [*self.given, *(item for turn in self.turns for item in turn.shown)]

    @property
    def violations(self) -> int:
        return sum(turn.action == "malformed" for turn in self.turns)

    @property
    def ignored(self) -> int:
        return sum(turn.complied is False for turn in self.turns)


@dataclass(frozen=True)
class Weights:
    """A version of the policy on its way to the rollout workers."""

    version: int
    shards: list[np.ndarray]  # each the bytes of a safetensors file; none if the tensors come another way
    shapes: dict[str, tuple[int, ...]]  # of every tensor, in the order that the learner sends them
    probe: list[int]
    probe_logprobs: list[float]  # the learner's, for probe[1:]; an engine must reproduce them
    adapters: bool = False  # the tensors are LoRA adapters, for the last whole weights that were loaded
