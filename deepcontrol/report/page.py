"""Fills the page's template."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from deepcontrol.evaluation import tables
from deepcontrol.evaluation.comparison import compare_evaluations, question_set
from deepcontrol.evaluation.folder import Row, flat
from deepcontrol.evaluation.outcomes import OUTCOMES
from deepcontrol.evaluation.setup import shapes_training
from deepcontrol.report import figures
from deepcontrol.report.subjects import Run, Scored, read_subjects
from deepcontrol_core.config import listed
from deepcontrol_core.errors import UserError
from deepcontrol_core.files import replace_text
from deepcontrol_core.folders import require_durable

HERE = Path(__file__).parent
PLACES = ("model", "data.train", "retrieval.index", "retrieval.corpus", "retrieval.encoder")


def write_report(runs: Sequence[str | Path], out: str | Path) -> Path:
    """Writes a page about these runs and evaluations; a run brings its own evaluations."""
    out = Path(out)
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"{out} is no name for a page. Give --out a file that ends in .html.")
    require_durable(out)
    trained, scored = read_subjects([Path(run) for run in listed(runs)])
    analyses = {each.name: each.results for each in scored}
    analyses |= {f"{run.name}, late training": run.late for run in trained if run.late}
    charts = {
        "curves": figures.curves(trained),
        "utility": figures.utility_by_step(trained),
        "scores": figures.scores(scored),
        "errors": {
            "Outcomes": figures.outcomes(analyses),
            "Searches by kind of question": figures.depth(analyses),
        }
        if analyses
        else {},
    }
    sources = [(each.name, each.episodes, each.results["mean"]["count"]) for each in scored]
    sources += [(f"{r.name}, training", r.episodes, sum(m["episodes"] for m in r.metrics)) for r in trained]
    data = {
        "figures": {
            group: [json.loads(f.to_json()) for f in each.values()] for group, each in charts.items()
        },
        "outcomes": {key: [title, figures.OUTCOME_COLOURS[key]] for key, title in OUTCOMES.items()},
        "episodes": [_compact(row) | {"source": name} for name, rows, _ in sources for row in rows],
    }
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(HERE), autoescape=True, trim_blocks=True)
    page = environment.get_template("page.html").render(
        title=", ".join([run.name for run in trained] or [each.name for each in scored]),
        runs=list(figures.coloured(trained)),
        charts=charts,
        data=data,
        total=sum(count for *_, count in sources),
        run_table=_run_table(trained),
        score_table=_score_table(scored),
        failed={each.name: len(each.results["failed"]) for each in scored if each.results["failed"]},
        comparisons=_comparisons(scored),
        run_settings=_settings({run.name: _trained_with(run) for run in trained}),
        scored_settings=_settings({each.name: _scored_with(each) for each in scored}),
        plotly=get_plotlyjs(),
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        replace_text(out, page.encode(errors="replace").decode())
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Give another --out.") from None
    return out


def _compact(row: Row) -> Row:
    """An observation's items stand in its reply already."""

    def brief(item: Row) -> Row:
        return item | {"text": item["text"][:160]}

    return row | {
        "turns": [turn | {"shown": [brief(item) for item in turn["shown"]]} for turn in row["turns"]],
        "steps": [step | {"passages": [], "corpus_ids": []} for step in row["steps"]],
    }


def _run_table(runs: Sequence[Run]) -> tables.Table:
    shown = {"reward": "reward", "em": "EM", "searches": "searches", "validation_em": "validation EM"}
    table = [
        ["Run", "Model", "Algorithm", "Protocol", "Steps", *(f"Last {t}" for t in shown.values()), "Time"]
    ]
    for run in runs:
        settings, minutes = run.settings, sum(row["seconds"] for row in run.metrics) / 60
        last = {key: value for row in run.metrics for key, value in row.items() if value is not None}
        table.append([run.name, _shareable("model", settings.model), settings.learner.algorithm.upper()])
        table[-1] += [settings.protocol.kind, f"{len(run.metrics):,} of {settings.train.steps:,}"]
        table[-1] += [f"{last[key]:.3f}" if key in last else "" for key in shown]
        table[-1].append(f"{minutes:.1f} min" if minutes < 120 else f"{minutes / 60:.1f} h")
    return table


def _score_table(scored: Sequence[Scored]) -> tables.Table:
    table = []
    for each in scored:
        header, *rows = tables.score_table(each.results)
        table += [[each.name if row is rows[0] else "", *row] for row in rows]
    return [["Evaluation", *header], *table] if table else []


def _comparisons(scored: Sequence[Scored]) -> list[tables.Table]:
    groups = defaultdict(list)
    for each in scored:
        groups[question_set(each.evaluation)].append(each.evaluation)
    paired = (compare_evaluations(group) for group in groups.values() if len(group) > 1)
    return [tables.comparison_table(comparison, by_dataset=False) for comparison in paired]


def _trained_with(run: Run) -> dict[str, Any]:
    return {key: value for key, value in flat(asdict(run.settings)).items() if shapes_training(key)}


def _scored_with(each: Scored) -> dict[str, Any]:
    return flat(each.results["setup"]) | {"engines": each.results["engines"]}


def _settings(columns: dict[str, dict[str, Any]]) -> dict[str, tables.Table]:
    """The settings in which the columns differ, and those that they share."""
    keys = dict.fromkeys(key for values in columns.values() for key in values)
    rows = [
        [key, *(_shareable(key, values.get(key)) for values in columns.values())]
        for key in keys
        if not key.endswith(("address", "endpoint"))
    ]
    return {
        "different": [["Setting", *columns], *(row for row in rows if len(set(row[1:])) > 1)],
        "shared": [["Setting", "Value"], *(row[:2] for row in rows if len(set(row[1:])) == 1)],
    }


def _shareable(key: str, value: Any) -> str:
    """A report is passed around, so a path shows only its last part."""
    if isinstance(value, list | tuple):
        return ", ".join(_shareable(key, item) for item in value)
    if key in PLACES and isinstance(value, str) and value.startswith(("/", "~", ".")):
        return PurePosixPath(value).name
    return "" if value is None else str(value)
