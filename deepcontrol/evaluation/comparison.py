"""A paired comparison of evaluations, with runs that differ only in their seed pooled."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from deepcontrol.evaluation.folder import IN_RUN, Evaluation, Row, evaluations_in, read_lines
from deepcontrol.evaluation.pairing import Key, by_question, mean_score, score_arrays, shared_questions
from deepcontrol.evaluation.setup import digest
from deepcontrol.evaluation.statistics import paired_difference
from deepcontrol.evaluation.summary import SCORES
from deepcontrol_core.config import listed
from deepcontrol_core.errors import UserError


def compare(runs: Sequence[str | Path]) -> dict[str, Any]:
    """Each system against the first. A run stands for its evaluation on the questions that all share."""
    if len(paths := [Path(run) for run in listed(runs)]) < 2:
        raise UserError("A comparison needs two runs or evaluations; the first is the baseline.")
    return compare_evaluations(_on_shared_questions(paths))


def compare_evaluations(evaluations: Sequence[Evaluation]) -> dict[str, Any]:
    named, systems = names(evaluations), _pooled(evaluations)
    rows = {evaluation: by_question(read_lines(evaluation.predictions)) for evaluation in evaluations}
    datasets = shared_questions(list(rows.values()))
    if not (shared := sum(map(len, datasets.values()))):
        raise UserError(f"{' and '.join(named.values())} share no question. Evaluate them on the same files.")

    def describe(system: list[Evaluation], among: list[list[Key]]) -> Row:
        described: Row = {"count": sum(map(len, among))}
        for score in SCORES:
            baseline, own = (
                score_arrays([rows[each] for each in side], among, score) for side in (systems[0], system)
            )
            described[score] = mean_score(own)
            if system is not systems[0]:
                described[f"{score}_difference"] = asdict(paired_difference(baseline, own))
        return described

    return {
        "questions": shared,
        "left_out": len({key for each in rows.values() for key in each}) - shared,
        "systems": [
            {
                "name": named[system[0]],
                "seeds": [named[each] for each in system],
                "datasets": {name: describe(system, [keys]) for name, keys in datasets.items()},
                "mean": describe(system, list(datasets.values())),
            }
            for system in systems
        ],
    }


def names(evaluations: Sequence[Evaluation]) -> dict[Evaluation, str]:
    """Short and distinct: the folder that the user chose, else the model's name with what sets it apart."""

    def choices(evaluation: Evaluation) -> list[str]:
        results, path = evaluation.results, evaluation.path
        name, kind = results["name"], results["setup"]["protocol"]["kind"]
        if path.name.endswith(digest(results["setup"])[:8]):
            above = path.parents[2].name if path.parent.name == IN_RUN and results["training"] else ""
            return [name, f"{name}, {kind}", f"{above}/{name}".lstrip("/"), f"{name}, {path.name}"]
        return [path.name, f"{path.parent.name}/{path.name}", f"{name}, {path.name}"]

    options = {evaluation: choices(evaluation) for evaluation in evaluations}
    uses = Counter(name for each in options.values() for name in set(each))
    return {
        evaluation: next((name for name in each if uses[name] == 1), f"{each[0]} ({number})")
        for number, (evaluation, each) in enumerate(options.items(), 1)
    }


def question_set(evaluation: Evaluation) -> str:
    return evaluation.results["setup"]["questions"]["sha256"]


def _on_shared_questions(paths: Sequence[Path]) -> list[Evaluation]:
    if len({path.resolve() for path in paths}) < len(paths):
        raise UserError("A run is named twice. Name each once.")
    found = {path: evaluations_in(path) for path in paths}
    for path, evaluations in found.items():
        if not evaluations:
            raise UserError(
                f"{path} holds no evaluation. Run `deepcontrol evaluate {path} --questions FILE`."
            )
    shared = set.intersection(*({question_set(each) for each in options} for options in found.values()))
    chosen = []
    for path, evaluations in found.items():
        fitting = [each for each in evaluations if question_set(each) in shared] or evaluations
        latest = max(map(_step, fitting))  # a run that was extended stands for its newer model
        if len(fitting := [each for each in fitting if _step(each) == latest]) > 1:
            choices = ", ".join(str(each.path) for each in fitting)
            raise UserError(f"{path} has several evaluations. Name one of: {choices}.")
        chosen += fitting
    return chosen


def _step(evaluation: Evaluation) -> int:
    return (evaluation.results["training"] or {}).get("step") or 0


def _pooled(evaluations: Sequence[Evaluation]) -> list[list[Evaluation]]:
    systems: dict[str, dict[int, Evaluation]] = defaultdict(dict)
    for evaluation in evaluations:
        results = evaluation.results
        training, setup = results["training"] or {}, results["setup"]
        # Runs that index the corpus themselves each have a build of their own.
        retrieval = (setup["retrieval"] or {}) | {"build": None}
        key, seed = digest([training.get("recipe"), setup["protocol"], retrieval]), training.get("seed", 0)
        is_new_seed = training and seed not in systems.get(key, ())
        systems[key if is_new_seed else str(evaluation.path)][seed] = evaluation
    if len(systems) == 1:  # only seeds of one recipe: it is they that are to be compared
        return [[evaluation] for evaluation in evaluations]
    return [list(seeds.values()) for seeds in systems.values()]
