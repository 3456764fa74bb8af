"""A stronger model plays the warm start's episodes, and the student repeats the right ones in its own format.

Only actions cross from teacher to student, so the two need share neither a tokenizer nor a template.
"""

import asyncio
import json
import random
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import astuple, replace
from itertools import batched
from pathlib import Path
from typing import Any

from actors.chat import Chat, load_tokenizer
from actors.replay import as_script, replay
from deepcontrol.console import progress, say
from deepcontrol.evaluation import runners
from deepcontrol.evaluation.setup import describe, digest
from deepcontrol.rewards.reward import Reward
from deepcontrol.runs.folder import RunFolder
from deepcontrol.runs.lines import read_lines
from deepcontrol.training.inputs import Inputs
from deepcontrol_core.errors import TrainingError, UserError
from deepcontrol_core.evidence import Retriever
from deepcontrol_core.files import append_line
from deepcontrol_core.records import Question, Request, Trajectory
from deepcontrol_core.settings import Settings, Templates

KEY_VARIABLE = "DEEPCONTROL_TEACHER_KEY"
BATCH = runners.ENDPOINT_CONCURRENCY
GIVE_UP_AFTER = 4 * BATCH  # questions without one right episode
TURN_TOKENS = 512  # The student's limit leaves a teacher no room to think.


async def run_teacher(inputs: Inputs, folder: RunFolder) -> None:
    """Plays questions until enough are right or none is left. Finished episodes are never played again."""
    wanted, file = inputs.settings.warm_start.episodes, _file(inputs, folder)
    played = _played(file)
    pending = [question for key, question in _questions(inputs) if key not in played]
    if _count(played) >= wanted or not pending:
        return
    settings, chat, starting = _teacher(inputs.settings)
    async with aclosing(Reward(settings.reward, folder.path)) as reward, starting as runner:
        with progress("The teacher's right episodes", wanted) as advance:
            advance(_count(played))
            for batch in batched(pending, BATCH):  # noqa: B911 (The last batch may be short.)
                if _count(played) >= wanted or (len(played) >= GIVE_UP_AFTER and not _count(played)):
                    break
                results: dict[Request, Trajectory | str] = {}
                await runner.run([Request(question, greedy=True) for question in batch], results.__setitem__)
                ended = [each for each in results.values() if not isinstance(each, str)]
                if not (episodes := [each for each in await reward.of_all(ended) if not each.failed]):
                    if _count(played) and batch[-1] is pending[-1]:  # These last few may never succeed.
                        break
                    problem = next((each for each in results.values() if isinstance(each, str)), "")
                    raise TrainingError(
                        f"The teacher could play none of {len(batch)} episodes. {problem} "
                        "The same command goes on from the finished ones."
                    )
                scripts = {e.request.question: as_script(e, chat) for e in episodes if e.success > 0.5}
                for question in batch:  # One that fails while others do not counts as wrong.
                    played[key := digest(astuple(question))] = scripts.get(question)
                    append_line(file, json.dumps({"question": key, "script": played[key]}, default=str))
                    advance(played[key] is not None)
    say(f"The teacher was right on {_count(played):,} of {len(played):,} questions.")


async def replayed(inputs: Inputs, folder: RunFolder, retriever: Retriever) -> list[Trajectory]:
    """Returns the teacher's right episodes as the student would have played them."""
    settings, played = inputs.settings, _played(_file(inputs, folder))
    chat = Chat(load_tokenizer(settings.model), settings.protocol)
    scripts = [(question, script) for key, question in _questions(inputs) if (script := played.get(key))]
    replays = (replay(Request(question), script, chat, retriever) for question, script in scripts)
    if not (episodes := [episode for episode in await asyncio.gather(*replays) if episode]):
        raise UserError(
            f"The teacher was right on {len(scripts):,} of {len(played):,} questions, and the student could "
            "repeat none of them. See what it answers with `deepcontrol evaluate`, set reward.judge if it "
            "answers in sentences, or clear warm_start.teacher."
        )
    return episodes[: settings.warm_start.episodes]


def _teacher(student: Settings) -> tuple[Settings, Chat, Any]:
    """Returns its settings, its chat and its runner. It has the student's tools, in a format of its own."""
    s, protocol = student.warm_start, student.protocol
    protocol = replace(
        protocol,
        format="auto",
        template_arguments={},
        templates=Templates(),
        turn_tokens=max(protocol.turn_tokens, TURN_TOKENS),
        episode_tokens=protocol.episode_tokens + 2 * TURN_TOKENS,
    )
    settings = replace(student, model=s.teacher or "", protocol=protocol)
    if s.teacher_endpoint:
        from actors.endpoint import endpoint_chat

        return (
            settings,
            endpoint_chat(protocol),
            runners.at_endpoint(settings, s.teacher_endpoint, KEY_VARIABLE),
        )
    from deepcontrol.models import with_checked_model

    settings = with_checked_model(settings)
    return settings, Chat(load_tokenizer(settings.model), settings.protocol), runners.on_own_engine(settings)


def _file(inputs: Inputs, folder: RunFolder) -> Path:
    """A run may change its settings until it has learnt, so the name stands for those that matter here."""
    s = inputs.settings
    # The teacher is described as an endpoint's model is, by its name alone, since its address may change.
    setup = describe(replace(s, model=s.warm_start.teacher or ""), [], endpoint="any")
    folder.inputs.mkdir(exist_ok=True)
    return folder.inputs / f"teacher-{digest([setup, s.reward.score])[:8]}.jsonl"


def _played(file: Path) -> dict[str, Any]:
    return {row["question"]: row["script"] for row in read_lines(file)} if file.exists() else {}


def _count(played: dict[str, Any]) -> int:
    return sum(script is not None for script in played.values())


def _questions(inputs: Inputs) -> Iterator[tuple[str, Question]]:
    distinct = list(dict.fromkeys(inputs.train))
    for question in random.Random(inputs.settings.seed).sample(distinct, len(distinct)):
        yield digest(astuple(question)), question
