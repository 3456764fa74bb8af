"""The questions of an evaluation, each under the name of its data set."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from deepcontrol_core.questions import read_questions
from deepcontrol_core.records import Question

FLASHRAG = "hf://datasets/RUC-NLPIR/FlashRAG_datasets"
# The multi-hop sets keep their test answers secret, so papers report on dev.
BENCHMARKS = {
    "nq": "test",
    "triviaqa": "test",
    "popqa": "test",
    "hotpotqa": "dev",
    "2wikimultihopqa": "dev",
    "musique": "dev",
    "bamboogle": "test",
}
ALL_BENCHMARKS = "paper"


def read_datasets(sources: Sequence[str], limit: int | None = None) -> list[Question]:
    """Sorted by data set, so that the order of `sources` changes nothing. `limit` is for each data set."""
    names = [name for source in sources for name in (BENCHMARKS if source == ALL_BENCHMARKS else [source])]
    files = {source: read_questions(source) for source in sorted(set(map(_located, names)))}
    stems = Counter(map(_stem, files))
    datasets = defaultdict(list)
    for source, questions in files.items():
        for question in questions:
            name = question.data_source
            if stems[name] > 1 and name == _stem(source):  # nq/test.jsonl and popqa/test.jsonl are two sets
                name = f"{Path(source).parent.name}/{name}"
            datasets[name].append(replace(question, data_source=name))
    return [question for name in sorted(datasets) for question in _sample(datasets[name], limit)]


def _located(name: str) -> str:
    if Path(name).is_file():
        return str(Path(name).resolve())
    key = name.lower()
    return f"{FLASHRAG}/{key}/{BENCHMARKS[key]}.jsonl" if key in BENCHMARKS else name


def _stem(source: str) -> str:
    return Path(source.removesuffix(".gz")).stem


def _sample(questions: list[Question], limit: int | None) -> list[Question]:
    """A larger limit keeps a smaller one's questions."""
    order = random.Random(0).sample(range(len(questions)), len(questions))
    return [questions[index] for index in sorted(order[:limit])]
