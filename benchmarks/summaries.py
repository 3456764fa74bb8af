"""Would root summaries chosen for the query serve better than a source's opening sentences?

Each question is searched for as it stands. The results are shown both ways, in as many characters: by the
opening, and by the sentence of the source's best passage that shares the most words with the query.
"""

import argparse
import asyncio
import json
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch

from actors.gold import GoldScorer
from actors.view import EvidenceView
from benchmarks.learning.local import start_worker
from benchmarks.learning.study import interval
from benchmarks.signals import sample
from deepcontrol.agent.source import open_retriever, standalone_settings
from deepcontrol.cluster.layout import plan_layout
from deepcontrol_core.evidence import Hit, Retriever
from deepcontrol_core.protocol import Action
from deepcontrol_core.records import Question
from deepcontrol_core.scores import contains_answer, normalize
from deepcontrol_core.sentences import SENTENCE_END
from deepcontrol_core.settings import Settings
from retrieval_service.index.summary import summarize


class ForTheQuery:
    def __init__(self, retriever: Retriever) -> None:
        self.retriever = retriever

    async def search(self, query: str, k: int) -> list[Hit]:
        words, hits = set(normalize(query).split()), []
        for hit in await self.retriever.search(query, k):
            text = hit.passages[0].text
            ends = [0, *(end.end() for end in SENTENCE_END.finditer(text)), len(text)]
            best = max(
                range(len(ends) - 1),
                key=lambda i: len(words & {*normalize(text[ends[i] : ends[i + 1]]).split()}),
            )
            hits.append(replace(hit, summary=summarize([text[ends[best] :]], 20, 220)))
        return hits


async def measure(settings: Settings, questions: list[Question]) -> dict[str, Any]:
    worker = start_worker(settings, retriever := open_retriever(settings.retrieval))
    chat = worker.chat

    async def shown(source: Any, question: Question) -> tuple[bool, float]:
        seen = await EvidenceView(source, chat).search(question.question, chat.protocol.observation_tokens)
        asked = chat.encode(chat.format.write(Action("search", question.question)))
        scorer = GoldScorer(worker.engine, chat, question.golden_answers, settings.control)
        score = await scorer.after(chat.prompt(question.question) + asked, seen.text)
        return contains_answer(seen.text, question.golden_answers), score

    sources = {"opening": retriever, "for_the_query": ForTheQuery(retriever)}
    rows = {name: await asyncio.gather(*(shown(s, q) for q in questions)) for name, s in sources.items()}
    changes = np.subtract(rows["for_the_query"], rows["opening"]).T
    return {
        "questions": len(questions),
        **{
            name: {side: fmean(row[column] for row in rows[side]) for side in rows}
            | {"change": interval(changes[column])}
            for column, name in enumerate(("shows_the_answer", "gold_score"))
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--questions", required=True)
    parser.add_argument("--limit", type=int, default=200)
    arguments = parser.parse_intermixed_args()
    settings = standalone_settings(arguments.model, ["protocol.kind=tree", *arguments.overrides])
    settings = plan_layout(settings, torch.cuda.device_count(), 1, training=False).settings
    print(json.dumps(asyncio.run(measure(settings, sample(arguments.questions, arguments.limit)))))


if __name__ == "__main__":
    main()
