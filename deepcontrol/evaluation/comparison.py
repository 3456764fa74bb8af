"""A paired comparison of evaluations, with runs that differ only in their seed pooled."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from deepcontrol.agent.source import as_run
from deepcontrol.evaluation.folder import IN_RUN, Evaluation, Row, evaluations_in, read_lines
from deepcontrol.evaluation.pairing import (
    ByQuestion,
    Key,
    by_question,
    mean_score,
    score_arrays,
    shared_questions,
)
from deepcontrol.evaluation.setup import digest
from deepcontrol.evaluation.statistics import paired_difference
from deepcontrol.evaluation.summary import scores_in
from deepcontrol.runs.folder import RunFolder
from deepcontrol_core.config import listed
from deepcontrol_core.errors import UserError

type Predictions = Mapping[Evaluation, ByQuestion]


def compare(runs: Sequence[str | Path]) -> dict[str, Any]:
    """Tests each system against the first. A run stands for its latest model that has shared questions."""
    if len(paths := [Path(run) for run in listed(runs)]) < 2:
        raise UserError("A comparison needs two runs or evaluations; the first is the baseline.")
    if len({path.resolve() for path in paths}) < len(paths):
        raise UserError("A run is named twice. Name each once.")
    found = [evaluations_in(path) for path in paths]
    rows = {evaluation: read_predictions(evaluation) for options in found for evaluation in options}
    chosen = representatives(found, rows)
    for path, options in zip(paths, chosen, strict=True):
        if not options:
            raise UserError(
                f"{path} holds no evaluation. Run `deepcontrol evaluate {path} --questions FILE`."
            )
    for path, options in zip(paths, chosen, strict=True):
        if len(options) > 1:
            choices = ", ".join(str(each.path) for each in options)
            raise UserError(f"{path} has several evaluations. Name one of: {choices}.")
    evaluations = [options[0] for options in chosen]
    return compare_evaluations({each: rows[each] for each in evaluations}, names(evaluations))


def read_predictions(evaluation: Evaluation) -> ByQuestion:
    """Returns a finished evaluation's predictions, and refuses a file that lacks some of them."""
    count = evaluation.results["mean"]["count"]
    with suppress(OSError, ValueError, KeyError):
        if len(rows := by_question(read_lines(evaluation.predictions))) == count:
            return rows
    raise UserError(
        f"{evaluation.predictions} is damaged. Run the same `deepcontrol evaluate` command again."
    )


def representatives(found: Sequence[Sequence[Evaluation]], rows: Predictions) -> list[list[Evaluation]]:
    """Narrows the evaluations of each run to those that stand for it in a comparison with the other runs.

    They share questions with every run and score its latest model. Among those, the ones whose very
    question set every run has are preferred.
    """
    asked = [{key for each in options for key in rows[each]} for options in found]
    chosen = []
    for options in found:
        fitting = [each for each in options if not any(keys.isdisjoint(rows[each]) for keys in asked)]
        latest = max(map(_step, fitting or options), default=0)
        chosen.append([each for each in fitting or options if _step(each) == latest])
    sets = [set(map(_question_set, options)) for options in chosen]
    return [
        [each for each in options if all(_question_set(each) in other for other in sets)] or options
        for options in chosen
    ]


def compare_evaluations(rows: Predictions, named: Mapping[Evaluation, str]) -> dict[str, Any]:
    """Tests each system among these evaluations against the first, on the questions that all of them have."""
    systems, datasets = _pooled(list(rows)), shared_questions(list(rows.values()))
    if not (shared := sum(map(len, datasets.values()))):
        sides = " and ".join(named[each] for each in rows)
        raise UserError(f"{sides} share no question. Evaluate them on the same files.")

    scores = scores_in(row for each in rows.values() for row in each.values())

    def describe(system: list[Evaluation], among: list[list[Key]]) -> Row:
        described: Row = {"count": sum(map(len, among))}
        for score in scores:
            baseline, own = (
                score_arrays([rows[each] for each in side], among, score) for side in (systems[0], system)
            )
            described[score] = mean_score(own)
            if system is not systems[0]:
                described[f"{score}_difference"] = asdict(paired_difference(baseline, own))
        return described

    labels = [label_of(system[0]) for system in systems]

    def name(first: Evaluation, label: str | None) -> str:
        if label and labels.count(label) == 1:
            return label + _earlier_step(first)
        return with_label(named[first], label)

    return {
        "questions": shared,
        "left_out": len({key for each in rows.values() for key in each}) - shared,
        "systems": [
            {
                "name": name(system[0], label),
                "label": label,
                "seeds": [named[each] for each in system],
                "datasets": {dataset: describe(system, [keys]) for dataset, keys in datasets.items()},
                "mean": describe(system, list(datasets.values())),
                "pooled": describe(system, [[key for keys in datasets.values() for key in keys]]),
            }
            for system, label in zip(systems, labels, strict=True)
        ],
    }


def names(evaluations: Sequence[Evaluation]) -> dict[Evaluation, str]:
    """Returns short, distinct names: the folder that the user chose, or else the model's name."""

    def choices(evaluation: Evaluation) -> list[str]:
        results, path = evaluation.results, evaluation.path
        name, kind = results["name"], results["setup"]["protocol"]["kind"]
        if path.name.endswith(digest(results["setup"])[:8]):
            above = path.parents[2].name if path.parent.name == IN_RUN and results["training"] else ""
            return [name, f"{name}, {kind}", f"{above}/{name}".lstrip("/"), f"{name}, {path.name}"]
        return [path.name, f"{path.parent.name}/{path.name}", f"{name}, {path.name}"]

    options = {each: [name + _earlier_step(each) for name in choices(each)] for each in evaluations}
    uses = Counter(name for each in options.values() for name in set(each))
    return {
        evaluation: next((name for name in each if uses[name] == 1), f"{each[0]} ({number})")
        for number, (evaluation, each) in enumerate(options.items(), 1)
    }


def run_of(evaluation: Evaluation) -> RunFolder | None:
    """Returns the run whose folder holds this evaluation of one of its models."""
    is_inside = evaluation.path.parent.name == IN_RUN and evaluation.results["training"]
    return as_run(evaluation.path.parents[1]) if is_inside else None


def label_of(evaluation: Evaluation) -> str | None:
    """Returns the label that the run has now, or else the one that it had when it was evaluated."""
    if run := run_of(evaluation):
        return run.settings().label
    return (evaluation.results["training"] or {}).get("label")


def with_label(name: str, label: str | None) -> str:
    return f"{label} ({name})" if label and label != name else name


def _question_set(evaluation: Evaluation) -> str:
    return evaluation.results["setup"]["questions"]["sha256"]


def _earlier_step(evaluation: Evaluation) -> str:
    """Returns a suffix for the name of an evaluation whose run has since been trained further."""
    run, step = run_of(evaluation), _step(evaluation)
    return f", step {step}" if run and 0 < step < (run.model_step or 0) else ""


def _step(evaluation: Evaluation) -> int:
    return (evaluation.results["training"] or {}).get("step") or 0


def _pooled(evaluations: Sequence[Evaluation]) -> list[list[Evaluation]]:
    systems: dict[str, dict[int, Evaluation]] = defaultdict(dict)
    for evaluation in evaluations:
        results = evaluation.results
        training, setup = results["training"] or {}, results["setup"]
        # Runs that index the corpus themselves each have a build of their own.
        retrieval = (setup["retrieval"] or {}) | {"build": None}
        key = digest([label_of(evaluation), training.get("recipe"), setup["protocol"], retrieval])
        seed = training.get("seed", 0)
        is_new_seed = training and seed not in systems.get(key, ())
        systems[key if is_new_seed else str(evaluation.path)][seed] = evaluation
    if len(systems) == 1:  # only seeds of one recipe: it is they that are to be compared
        return [[evaluation] for evaluation in evaluations]
    return [list(seeds.values()) for seeds in systems.values()]
