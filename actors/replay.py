"""One model's episode as a script that any other model can repeat, whatever its tokenizer and format."""

from typing import Any, TypedDict

from actors.chat import Chat
from actors.engines.interface import Generation
from actors.episode import Episode, Guide, PolicyError
from deepcontrol_core.citations import with_citations
from deepcontrol_core.evidence import Retriever
from deepcontrol_core.protocol import Action
from deepcontrol_core.records import ActionKind, Request, Trajectory
from deepcontrol_core.scores import contains_answer


class Move(TypedDict):
    kind: ActionKind
    argument: str
    nodes: list[str]  # in place of ids, which depend on what fitted into each observation
    arguments: dict[str, Any]


class Script(TypedDict):
    moves: list[Move]
    saw_answer: bool


def as_script(trajectory: Trajectory, chat: Chat) -> Script | None:
    """Leaves out malformed turns. An answer from memory gives no script, since it teaches no search."""
    turns = [turn for turn in trajectory.turns if turn.action != "malformed"]
    if chat.tools and len(turns) == 1:
        return None
    nodes = {item.number: item.node for turn in turns for item in turn.shown}
    moves = [
        Move(
            kind=turn.action,
            argument=turn.argument,
            nodes=[nodes[number] for number in turn.ids],
            arguments=chat.format.parse(turn.text).arguments,
        )
        for turn in turns
    ]
    return Script(moves=moves, saw_answer=_saw_answer(trajectory))


async def replay(request: Request, script: Script, chat: Chat, retriever: Retriever) -> Trajectory | None:
    """Returns None if the script does not fit this model's limits, or its evidence is not shown to it."""
    try:
        trajectory = await Episode(request, chat, retriever, _Replay(script["moves"]), Guide()).run()
    except PolicyError:
        return None
    is_whole = trajectory.end == "answered" and not trajectory.violations
    return trajectory if is_whole and _saw_answer(trajectory) >= script["saw_answer"] else None


def written(action: Action, episode: Episode, max_tokens: int) -> Generation:
    """Returns an action as the episode's policy would have sampled it."""
    chat = episode.chat
    closing = chat.thought[1] if chat.opening(len(episode.turns)) else ""
    tokens = chat.encode(closing + chat.format.write(action))[:max_tokens]
    return Generation(tokens, [0.0] * len(tokens))


class _Replay:
    def __init__(self, moves: list[Move]) -> None:
        self._moves = iter(moves)

    async def write(self, episode: Episode, max_tokens: int) -> Generation:
        move, numbers = next(self._moves, None), episode.view.numbers
        if move is None or not numbers.keys() >= set(move["nodes"]):
            raise PolicyError
        ids, text = tuple(numbers[node] for node in move["nodes"]), episode.chat.plain(move["argument"])
        if move["kind"] == "answer":
            text = with_citations(text, ids)
        return written(Action(move["kind"], text, ids, move["arguments"]), episode, max_tokens)


def _saw_answer(trajectory: Trajectory) -> bool:
    answers = trajectory.request.question.golden_answers
    return any(contains_answer(f"{item.title} {item.text}", answers) for item in trajectory.shown)
