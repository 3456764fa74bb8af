"""The questions of an evaluation, each under the name of its data set."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from deepcontrol_core.questions import read_questions
from deepcontrol_core.records import Question
from deepcontrol_core.settings import DataSettings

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


def read_datasets(
    sources: Sequence[str],
    limit: int | None = None,
    question_field: str | None = None,
    answer_field: str | None = None,
    trained: DataSettings | None = None,
) -> list[Question]:
    """Returns the questions sorted by data set, so that the order of `sources` changes nothing.

    `limit` is for each data set. The files that a run was `trained` or validated on are read with that
    run's fields, unless others are named. The named benchmarks have a known layout, and take no fields.
    """
    own = {_located(name) for name in (*trained.train, *trained.validation)} if trained else set()
    names = [name for source in sources for name in (BENCHMARKS if source == ALL_BENCHMARKS else [source])]
    files = {}
    for source, name in sorted({_located(name): name for name in names}.items()):
        fields = question_field, answer_field
        if trained and source in own:
            fields = question_field or trained.question_field, answer_field or trained.answer_field
        is_benchmark = source != name and source.startswith(FLASHRAG)
        files[source] = read_questions(source) if is_benchmark else read_questions(source, *fields)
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
    if (path := Path(name).expanduser()).is_file():
        return str(path.resolve())
    key = name.lower()
    return f"{FLASHRAG}/{key}/{BENCHMARKS[key]}.jsonl" if key in BENCHMARKS else name


def _stem(source: str) -> str:
    return Path(source.removesuffix(".gz")).stem


def _sample(questions: list[Question], limit: int | None) -> list[Question]:
    """A larger limit keeps a smaller one's questions."""
    order = random.Random(0).sample(range(len(questions)), len(questions))
    return [questions[index] for index in sorted(order[:limit])]
