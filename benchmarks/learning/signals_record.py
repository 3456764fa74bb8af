"""Episodes that are scored in full but never steered, so that any rule can be replayed on them afterwards."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import PAPER
from benchmarks.learning.local import run_episodes, start_worker
from controller.service import UtilityController
from deepcontrol.agent.source import open_retriever
from deepcontrol.cluster.layout import plan_layout
from deepcontrol.console import progress
from deepcontrol.runs.trajectories import as_row
from deepcontrol_core.evidence import Retriever
from deepcontrol_core.records import Question, Request, Trajectory
from deepcontrol_core.scores import contains_answer
from deepcontrol_core.settings import Settings

BATCH = 16  # episodes between saves


class Onlooker(UtilityController):
    async def resolve(self, *_: Any) -> None:
        return None


def record(settings: Settings, questions: Sequence[Question], out: Path) -> None:
    """Appends to `out` the episodes that it lacks."""
    control = replace(settings.control, extent=False, resolution=True, bridges=True, expand_above=-1)
    settings = plan_layout(replace(settings, control=control), torch.cuda.device_count(), 1, False).settings
    retriever = open_retriever(settings.retrieval)
    worker = start_worker(settings, retriever)
    worker.controller = Onlooker(control, retriever)
    done = len(out.read_text().splitlines()) if out.exists() else 0
    requests = [Request(question, "controlled", seed=seed) for seed, question in enumerate(questions)][done:]

    async def run() -> None:
        with progress("Recording", len(requests)) as advance, out.open("a") as file:
            for start in range(0, len(requests), BATCH):
                for episode in await run_episodes(worker, requests[start : start + BATCH]):
                    extras = await _for_other_rules(episode, retriever, settings.protocol.top_k)
                    print(json.dumps(as_row(episode) | {"extras": extras}), file=file, flush=True)
                    advance(1)
        await retriever.close()

    asyncio.run(run())
    worker.engine.close()


async def _for_other_rules(episode: Trajectory, retriever: Retriever, top_k: int) -> list[dict[str, Any]]:
    """For each step: novelty as the paper measures it, and the passages that hold the gold string."""
    paper, answers = UtilityController(PAPER, retriever), episode.request.question.golden_answers
    extras, earlier = [], list[str]()
    for step in episode.steps:
        found = [passage for hit in await retriever.search(step.query, top_k) for passage in hit.passages]
        novelties = await paper.novelties([passage.id for passage in found], earlier) if found else []
        extras.append(
            {
                "paper_novelty": dict(zip((passage.corpus_id for passage in found), novelties, strict=True)),
                "with_answer": [p.corpus_id for p in found if contains_answer(p.text, answers)],
            }
        )
        earlier += step.passages
    return extras
