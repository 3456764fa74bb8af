"""Gathers what a report is about: runs, evaluations, and the paired tests between the evaluations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from deepcontrol.agent.source import as_run
from deepcontrol.evaluation import comparison
from deepcontrol.evaluation.folder import Evaluation, Row, evaluations_in
from deepcontrol.evaluation.gains import Gains, training_gains
from deepcontrol.evaluation.pairing import ByQuestion
from deepcontrol.report.history import Episodes, History
from deepcontrol.report.reading import Reader
from deepcontrol.report.sampling import by_outcome
from deepcontrol.report.settings import distinct_tails
from deepcontrol.runs.folder import RunFolder
from deepcontrol_core.errors import UserError
from deepcontrol_core.settings import Settings

EPISODES = 1200  # in the browser, shared among the runs and evaluations


@dataclass(frozen=True)
class Run:
    name: str
    colour: int  # an index into the palette
    settings: Settings
    gains: Gains
    metrics: list[Row]
    validation: dict[str, Row]  # EM by stage
    searches: list[tuple[int, Row]]  # scored search steps, each with its place in its episode
    training: Episodes
    validations: list[Episodes]


@dataclass(frozen=True)
class Scored:
    name: str
    colour: int  # that of its run, if the run is in the report
    results: Row
    episodes: Episodes


@dataclass(frozen=True)
class Subjects:
    runs: list[Run]
    scored: list[Scored]
    comparisons: list[Row]  # as `compare` returns them
    untested: list[str]  # why an evaluation is in none of those
    damaged: list[str]


def read_subjects(paths: Sequence[Path]) -> Subjects:
    if not paths:
        raise UserError("A report needs at least one run or evaluation.")
    folders, found, damaged = [], [], []
    rows: dict[Evaluation, ByQuestion] = {}
    for path in dict.fromkeys(path.resolve() for path in paths):
        run, evaluations = as_run(path), evaluations_in(path)
        if not run and not evaluations:
            raise UserError(f"{path} is neither a run's folder nor an evaluation's. Name one that is.")
        folders += [run] if run else []
        for evaluation in evaluations:
            if any(evaluation.path == known.path for known in rows):
                continue
            try:
                rows[evaluation] = comparison.read_predictions(evaluation)
            except UserError, ValueError:
                if not run:  # the user asked for this very evaluation
                    raise
                damaged.append(f"{path.name}: {evaluation.path.relative_to(path)}")
        if intact := [each for each in evaluations if each in rows]:
            found.append(intact)

    named, share = comparison.names(list(rows)), max(EPISODES // max(len(folders) + len(rows), 1), 1)
    tails = distinct_tails([str(folder.path) for folder in folders])
    colours = {folder.path: number for number, folder in enumerate(folders)}
    runs = [_run(f, tails[str(f.path)], colours[f.path], share, damaged) for f in folders]
    scored = []
    for evaluation, name in named.items():
        owner = next((path for path in evaluation.path.parents if path in colours), evaluation.path)
        colour = colours.setdefault(owner, len(colours))
        title = comparison.with_label(name, comparison.label_of(evaluation))
        if any(run.name == title and run.colour != colour for run in runs):
            title += ", evaluation"
        episodes = _examples(evaluation, title, list(rows[evaluation].values()), share, damaged)
        scored.append(Scored(title, colour, evaluation.results, episodes))
    return Subjects(runs, scored, *_paired_tests(found, rows, named), damaged)


def _run(folder: RunFolder, name: str, colour: int, share: int, damaged: list[str]) -> Run:
    history = History(folder)
    name = comparison.with_label(name, history.settings.label)
    validations = history.validation_episodes(share // 2)
    training, searches = history.training_episodes(share - sum(len(each.sample) for each in validations))
    training, *validations = (replace(each, name=f"{name}, {each.name}") for each in (training, *validations))
    scores = history.validation_scores()
    damaged += [f"{name}: {file}" for file in sorted(history.reader.damaged)]
    gains = training_gains(folder)
    return Run(
        name, colour, history.settings, gains, history.metrics, scores, searches, training, validations
    )


def _examples(
    evaluation: Evaluation, name: str, predictions: list[Row], share: int, damaged: list[str]
) -> Episodes:
    wanted = {row["line"]: row["outcome"] for row in by_outcome(predictions, share)}
    reader = Reader(evaluation.path)
    rows = reader.rows(evaluation.trajectories, len(predictions), only=wanted)
    sample = sorted(
        (row | {"line": n, "outcome": wanted[n]} for n, row in rows), key=lambda row: row["group"]
    )
    damaged += [f"{name}: {file}" for file in reader.damaged]
    return Episodes(name, sample, len(predictions), evaluation.results)


def _paired_tests(
    found: Sequence[Sequence[Evaluation]], rows: comparison.Predictions, named: dict[Evaluation, str]
) -> tuple[list[Row], list[str]]:
    """Returns the test that `compare` gives, and why any evaluation is left out of it.

    Where `compare` would ask for a choice, there is one test for each group that has questions in common.
    """
    chosen = [each for options in comparison.representatives(found, rows) for each in options]
    groups: list[tuple[set, list[Evaluation]]] = []
    for evaluation in chosen:
        group = next((group for group in groups if not group[0].isdisjoint(rows[evaluation])), None)
        if group is None:
            groups.append(group := (set(rows[evaluation]), []))
        group[0].intersection_update(rows[evaluation])
        group[1].append(evaluation)
    tests = [{each: rows[each] for each in members} for _, members in groups if len(members) > 1]
    untested = [
        f"{name} is in no paired test: "
        + (
            "it has no question in common with the rest."
            if each in chosen
            else "its run has an evaluation of a later model, or on the same questions as the rest."
        )
        for each, name in named.items()
        if len(named) > 1 and not any(each in test for test in tests)
    ]
    return [comparison.compare_evaluations(test, named) for test in tests], untested
