"""Fills the page's template."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from deepcontrol.console import warn
from deepcontrol.evaluation import tables
from deepcontrol.evaluation.folder import Row, flat
from deepcontrol.evaluation.gains import gains_table
from deepcontrol.evaluation.outcomes import OUTCOMES
from deepcontrol.report import figures
from deepcontrol.report.destination import require_replaceable, save_page
from deepcontrol.report.history import Episodes
from deepcontrol.report.settings import settings_tables, shareable
from deepcontrol.report.subjects import Run, Scored, Subjects, read_subjects
from deepcontrol_core.config import listed

HERE = Path(__file__).parent


def write_report(runs: Sequence[str | Path], out: str | Path) -> Path:
    """Writes a page about these runs and evaluations; a run brings its own evaluations."""
    require_replaceable(out := Path(out))
    subjects = read_subjects([Path(run) for run in listed(runs)])
    for name in subjects.damaged:
        warn(f"{name} is damaged. The report holds what is intact.")
    save_page(out, _render(subjects))
    return out


def _render(subjects: Subjects) -> str:
    runs, scored, analyses = subjects.runs, subjects.scored, list(_analyses(subjects))
    charts = {
        "headline": figures.headline(runs),
        "curves": figures.curves(runs),
        "utility": figures.utility_by_step(runs),
        "scores": figures.scores(scored),
        "depth": figures.depth(analyses),
    }
    sources = [(each.episodes, None) for each in scored]
    for run in runs:
        sources += [(each, None) for each in reversed(run.validations)]
    trained = [(run.training, run.settings.learner.imitation > 0) for run in runs]
    outcomes = {key: [title, figures.OUTCOME_COLOURS[key]] for key, title in OUTCOMES.items()}
    data = {
        "figures": {
            group: [json.loads(f.to_json()) for f in each.values()] for group, each in charts.items()
        },
        "outcomes": outcomes,
        "episodes": [row for source in (*sources, *trained) for row in _browser_rows(*source)],
    }
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(HERE), autoescape=True, trim_blocks=True)
    environment.globals |= {
        "colour": figures.colour,
        "gains_table": gains_table,
        "comparison_table": tables.comparison_table,
    }
    return environment.get_template("page.html").render(
        title=", ".join([run.name for run in runs] or [each.name for each in scored]),
        subjects=subjects,
        charts=charts,
        analyses=analyses,
        outcomes=outcomes,
        data=data,
        total=sum(source.total for source, _ in (*sources, *trained)),
        run_table=_run_table(runs),
        score_table=_score_table(scored),
        run_settings=settings_tables({run.name: flat(asdict(run.settings)) for run in runs}),
        scored_settings=settings_tables(
            {each.name: flat(each.results["setup"]) | {"engines": each.results["engines"]} for each in scored}
        ),
        plotly=get_plotlyjs(),
    )


def _analyses(subjects: Subjects) -> Iterator[figures.Analysis]:
    for each in subjects.scored:
        yield figures.Analysis(each.name, each.colour, each.results)
    for run in subjects.runs:
        named = {each.name: each.analysis for each in run.validations}
        named[f"{run.name}, late training"] = run.training.analysis
        yield from (figures.Analysis(name, run.colour, found) for name, found in named.items() if found)


def _browser_rows(source: Episodes, without_guidance: bool | None) -> Iterator[Row]:
    """Yields a source's episodes with an id each, and without the text that their replies repeat.

    `without_guidance` is whether the learner left out the guidance, or None if it never saw these episodes.
    """
    for row in source.sample:
        turns = [
            turn
            | {
                "shown": [item | {"text": item["text"][:160]} for item in turn["shown"]],
                "use": _use_of(turn, without_guidance),
            }
            for turn in row["turns"]
        ]
        yield row | {
            "address": "/".join(str(part) for part in (source.name, row.get("step"), row["line"]) if part),
            "source": source.name,
            "turns": turns,
            "steps": [step | {"passages": [], "corpus_ids": []} for step in row["steps"]],
        }


def _use_of(turn: Row, without_guidance: bool | None) -> str:
    """Returns what the learner did with a turn's tokens. It follows `Sample.of`."""
    if without_guidance is None:
        return "written"
    if not turn["guidance"] or turn["guidance"]["kind"] == "expand":
        return "trained"
    if without_guidance:
        return "dropped"
    return "dead-end" if turn["action"] == "answer" else "untrained"


def _run_table(runs: Sequence[Run]) -> tables.Table:
    shown = {"reward_unguided": "Last unguided reward", "em_unguided": "Last unguided EM"}
    table = [["Run", "Model", "Algorithm", "Protocol", "Steps", *shown.values(), "Time"]]
    for run, model in zip(runs, shareable("model", [run.settings.model for run in runs]), strict=True):
        settings, minutes = run.settings, sum(row["seconds"] for row in run.metrics) / 60
        last = {key: value for row in run.metrics for key, value in row.items() if value is not None}
        table.append([run.name, model, settings.learner.algorithm.upper(), settings.protocol.kind])
        table[-1].append(f"{last.get('step', 0):,} of {settings.train.steps:,}")
        table[-1] += [f"{last[key]:.3f}" if key in last else "" for key in shown]
        table[-1].append(f"{minutes:.1f} min" if minutes < 120 else f"{minutes / 60:.1f} h")
    return table


def _score_table(scored: Sequence[Scored]) -> tables.Table:
    table = []
    for each in scored:
        header, *rows = tables.score_table(each.results)
        table += [[each.name if row is rows[0] else "", *row] for row in rows]
    return [["Evaluation", *header], *table] if table else []
