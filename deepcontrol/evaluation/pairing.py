"""Pairs the episodes of several systems question by question, for `compare` and for a run's gains."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

type Key = tuple[tuple[str, ...], int]
type ByQuestion = dict[Key, dict[str, Any]]


def by_question(rows: Iterable[dict[str, Any]]) -> ByQuestion:
    """Keys rows by question and answers, since ids repeat across files. A duplicate pairs with its copy."""
    keyed, copies = {}, Counter[tuple[str, ...]]()
    for row in rows:
        copies[content := (row["question"], *row["golden_answers"])] += 1
        keyed[content, copies[content]] = row
    return keyed


def shared_questions(sides: Sequence[ByQuestion]) -> dict[str, list[Key]]:
    """Returns the questions that every side has, under the names that the first gives its data sets."""
    datasets = defaultdict(list)
    for key, row in sides[0].items():
        if all(key in side for side in sides):
            datasets[row["data_source"]].append(key)
    return dict(datasets)


def score_arrays(seeds: Sequence[ByQuestion], datasets: Iterable[list[Key]], score: str) -> list[np.ndarray]:
    """Returns one array [seeds, questions] for each data set, as `paired_difference` takes them."""
    return [np.array([[seed[key][score] for key in keys] for seed in seeds]) for keys in datasets]


def mean_score(arrays: Sequence[np.ndarray]) -> float:
    """Returns the mean in which every data set weighs the same."""
    return float(np.mean([scores.mean() for scores in arrays]))
