"""From an evaluation's rows to its numbers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from deepcontrol.evaluation.folder import Row
from deepcontrol.evaluation.outcomes import OUTCOMES, outcome, question_kind
from deepcontrol.evaluation.statistics import estimate, mean_estimate
from deepcontrol_core.citations import abstains, is_unanswerable

SCORES = ("em", "f1")
COSTS = ("searches", "expansions", "violations", "tokens", "sampled_tokens")
KEPT = (
    *("group", "id", "data_source", "question", "golden_answers", "prediction", "end", *SCORES, *COSTS),
    *("judged", "parts", "citation_precision"),
)


def scores_in(rows: Iterable[Row]) -> tuple[str, ...]:
    """Returns the names of the scores that every row has. A judge's verdict is one of them."""
    return (*SCORES, "judged") if all("judged" in row for row in rows) else SCORES


def prediction(row: Row, kind: str, labelled: set[str]) -> Row:
    """Returns a trajectory's row with its outcome, and without its text."""
    return brief(row, outcome(row, kind, labelled))


def brief(row: Row, its_outcome: str) -> Row:
    analysis = {"outcome": its_outcome, "kind": question_kind(row)}
    return {name: row[name] for name in KEPT if name in row} | analysis | {"searches": len(row["steps"])}


def grouped(rows: Sequence[Row], key: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return dict(sorted(groups.items()))


def scores(predictions: Sequence[Row]) -> dict[str, Any]:
    """For each data set, and for their mean."""
    groups = grouped(predictions, lambda row: row["data_source"])
    datasets: dict[str, Row] = {name: {"count": len(rows)} for name, rows in groups.items()}
    mean: Row = {"count": len(predictions)}
    for score in scores_in(predictions):
        parts = {name: estimate([row[score] for row in rows]) for name, rows in groups.items()}
        for name, part in parts.items():
            datasets[name][score] = asdict(part)
        mean[score] = asdict(mean_estimate(list(parts.values())))
    for cost in COSTS:
        for name, rows in groups.items():
            datasets[name][cost] = fmean(row[cost] for row in rows)
        mean[cost] = fmean(dataset[cost] for dataset in datasets.values())
    return {"datasets": datasets, "mean": mean}


def analysis(predictions: Sequence[Row]) -> dict[str, Any]:
    outcomes = Counter(row["outcome"] for row in predictions)
    return {
        "outcomes": {name: outcomes[name] for name in OUTCOMES},
        "reward": _reward_parts([row.get("parts", {}) for row in predictions]),
        "trust": _trust(predictions),
        "ends": dict(Counter(row["end"] for row in predictions)),
        "depth": {
            kind: {"count": len(rows), **{n: fmean(row[n] for row in rows) for n in ("searches", "em")}}
            for kind, rows in grouped(predictions, lambda row: row["kind"]).items()
        },
    }


def _reward_parts(parts: Sequence[dict[str, float]]) -> dict[str, float]:
    """Returns none unless every episode has its reward."""
    names = dict.fromkeys(name for each in parts for name in each) if all(parts) else {}
    return {name: fmean(each.get(name, 0) for each in parts) for name in names}


def _trust(predictions: Sequence[Row]) -> dict[str, Row]:
    """Returns each rate with the number of episodes that it is a mean of. A rate of none is left out."""
    cited = [row["citation_precision"] for row in predictions if "citation_precision" in row]
    abstained: dict[bool, list[bool]] = {True: [], False: []}
    for row in predictions:
        abstained[is_unanswerable(row["golden_answers"])].append(abstains(row["prediction"]))
    rates = {"citation_precision": cited, "abstained_rightly": abstained[True]}
    if cited or abstained[True] or any(abstained[False]):
        rates["abstained_wrongly"] = abstained[False]
    return {name: {"value": fmean(values), "count": len(values)} for name, values in rates.items() if values}
