"""The report's charts, as Plotly figures. Their colours suit a light page and a dark one alike."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from html import escape
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb

from deepcontrol.evaluation.folder import Row
from deepcontrol.evaluation.gains import stage_name, stage_step
from deepcontrol.evaluation.statistics import proportion
from deepcontrol.evaluation.tables import parts
from deepcontrol.report.subjects import Run, Scored

# These follow Okabe and Ito's palette, which stays distinct for colour-blind readers.
COLOURS = ["#1583c6", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#858b95"]
DASHES = ["solid", "dash", "dot", "dashdot"]  # for runs beyond the palette
PATTERNS = ["", "/", ".", "x", "\\", "-", "+", "|"]  # for bars that share a colour
OUTCOME_COLOURS = {
    "correct": "#3cb483",
    "correct_searched_on": "#8fd0b2",
    "malformed": "#959ca8",
    "searched_on": "#b08ad6",
    "misread": "#e8788a",
    "too_few_searches": "#edae49",
    "not_retrieved": "#5b9bd0",
    "not_expanded": "#a6d0e8",
    "not_in_corpus": "#c4a484",
    "undetermined": "#d5d9df",
}
POINTS = 400  # on a curve; a longer run is averaged in windows
CURVES = {
    "reward_unguided": "Reward, unguided episodes",
    "searches": "Searches per episode",
    "expansions": "Expansions per episode",
    "utility": "Utility of a search step",
    "violations": "Malformed turns per episode",
    "kl": "KL to the reference",
    "entropy": "Entropy",
}
GRID = {
    "gridcolor": "rgba(128, 136, 150, 0.18)",
    "zerolinecolor": "rgba(128, 136, 150, 0.4)",
    "automargin": True,
    "fixedrange": True,  # so that a finger on a chart scrolls the page
    "exponentformat": "e",
    "title": {"standoff": 6, "font": {"size": 11}},
}
LAYOUT = {
    "template": {"layout": {"xaxis": GRID, "yaxis": GRID}},
    "font": {"family": "Inter, system-ui, sans-serif", "size": 11},
    "paper_bgcolor": "rgba(0, 0, 0, 0)",
    "plot_bgcolor": "rgba(0, 0, 0, 0)",
    "hoverlabel": {"bgcolor": "#1c2430", "font": {"color": "white"}, "namelength": -1},
    "margin": {"l": 8, "r": 8, "t": 8, "b": 8},
    "legend": {"orientation": "h", "y": 1, "yanchor": "bottom", "traceorder": "normal"},
    "height": 190,
}


class Analysis(NamedTuple):
    name: str
    colour: int
    results: Row  # with the keys of `summary.analysis`


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def label(text: str) -> str:
    """Escapes a user's text, since Plotly reads a few HTML tags in any label."""
    return escape(text, quote=False)


def headline(runs: Sequence[Run]) -> dict[str, go.Figure]:
    """Returns the charts that show whether training helped. No guided episode counts in them."""
    figures = {}
    if stages := sorted(
        {stage for run in runs for stage in run.validation}, key=lambda s: (stage_step(s), s)
    ):
        figure = figures["Exact match in validation, with 95% intervals"] = _figure(
            showlegend=False,
            yaxis_rangemode="tozero",
            xaxis={"type": "category", "categoryarray": [stage_name(stage) for stage in stages], "nticks": 8},
        )
        for run in runs:
            scores = {stage_name(stage): run.validation[stage] for stage in stages if stage in run.validation}
            figure.add_scatter(
                x=list(scores),
                **_with_intervals(list(scores.values())),
                name=label(run.name),
                mode="lines+markers",
                line=_line(run),
            )
    return figures | _curves(
        runs, {"em_unguided": "Exact match in unguided training episodes, with 95% intervals"}
    )


def curves(runs: Sequence[Run]) -> dict[str, go.Figure]:
    return _curves(runs, CURVES)


def utility_by_step(runs: Sequence[Run]) -> dict[str, go.Figure]:
    figures = {}
    for measure in ("novelty", "effectiveness", "utility") if any(run.searches for run in runs) else ():
        figure = figures[measure.capitalize()] = _figure(
            showlegend=False,
            yaxis_range=[-0.04, 1.04],
            xaxis={"title": "Search in the episode", "type": "category"},
        )
        for run in runs:
            values = defaultdict(list)
            for place, step in run.searches:
                values[place].append(step[measure])
            groups = [values[place] for place in sorted(values)]
            errors = [np.std(group, ddof=1) / len(group) ** 0.5 if len(group) > 1 else 0 for group in groups]
            figure.add_scatter(
                x=sorted(values),
                y=[np.mean(group) for group in groups],
                error_y={"array": errors, "thickness": 1, "width": 3},
                text=[len(group) for group in groups],
                hovertemplate="%{y:.2f} over %{text} steps",
                name=label(run.name),
                mode="lines+markers",
                line=_line(run),
            )
    return figures


def scores(scored: Sequence[Scored]) -> dict[str, go.Figure]:
    figures = {}
    for score, title in (("em", "Exact match"), ("f1", "F1")) if scored else ():
        figure = figures[title] = _bars(len(scored))
        for each, marker in zip(scored, _markers(scored), strict=True):
            estimates = {label(name): part[score] for name, part in parts(each.results)}
            values = _with_intervals(list(estimates.values()))
            figure.add_bar(x=list(estimates), **values, name=label(each.name), marker=marker)
        figure.update_traces(error_y_color="#858b95")
    return figures


def depth(analyses: Sequence[Analysis]) -> dict[str, go.Figure]:
    figure = _bars(len(analyses))
    for analysis, marker in zip(analyses, _markers(analyses), strict=True):
        kinds = analysis.results["depth"]
        figure.add_bar(
            x=[label(kind) for kind in kinds],
            y=[part["searches"] for part in kinds.values()],
            customdata=[part["count"] for part in kinds.values()],
            hovertemplate="%{y:.2f} over %{customdata} episodes",
            name=label(analysis.name),
            marker=marker,
        )
    return {"Searches by kind of question": figure} if analyses else {}


def _curves(runs: Sequence[Run], titles: dict[str, str]) -> dict[str, go.Figure]:
    figures = {}
    for metric, title in titles.items():
        if not any(row.get(metric) is not None for run in runs for row in run.metrics):
            continue
        figure = figures[title] = _figure(showlegend=False, hovermode="x unified", xaxis_title="Step")
        # The guided share lies on the lower axis, so that the curves are drawn over it.
        figure.update_layout(
            yaxis={
                "range": [0, 1],
                "side": "right",
                "showgrid": False,
                "tickvals": [0, 0.5, 1],
                "tickformat": ".0%",
            },
            yaxis2={"overlaying": "y", "side": "left", "tickmode": "auto"},
        )
        if max(len(run.metrics) for run in runs) < 8:  # Plotly would put ticks between steps
            figure.update_layout(xaxis_dtick=1)
        for run in runs:
            figure.add_scatter(
                **_series(run, "guided_share"),
                name=f"{label(run.name)}: guided",
                mode="lines",
                line={"width": 0, "shape": "hvh", "color": colour(run.colour)},
                fill="tozeroy",
                fillcolor=f"rgba(128, 136, 150, {0.18 / len(runs):.3f})",
            )
            series = _series(run, metric)
            mode = "lines" if len(series["x"]) > 30 else "lines+markers"
            figure.add_scatter(
                **series, name=label(run.name), mode=mode, line=_line(run), marker_size=5, yaxis="y2"
            )
    return figures


def _line(run: Run) -> dict[str, Any]:
    return {
        "color": colour(run.colour),
        "width": 1.8,
        "dash": DASHES[run.colour // len(COLOURS) % len(DASHES)],
    }


def _markers(bars: Sequence[Scored | Analysis]) -> Iterator[dict[str, Any]]:
    """Yields the style of each bar. It has its run's colour, and a pattern if an earlier bar has too."""
    uses = Counter[str]()
    for bar in bars:
        own = colour(bar.colour)
        shape = PATTERNS[uses[own] % len(PATTERNS)]
        yield {
            "color": own,
            "pattern": {"shape": shape, "fillmode": "overlay", "fgcolor": "white", "size": 6},
        }
        uses[own] += 1


def _with_intervals(estimates: Sequence[Row]) -> dict[str, Any]:
    above, below = ([abs(e.get(end, e["value"]) - e["value"]) for e in estimates] for end in ("high", "low"))
    errors = {"array": above, "arrayminus": below, "thickness": 1.2, "width": 3}
    return {"y": [e["value"] for e in estimates], "error_y": errors, "yhoverformat": ".3f"}


def _bars(count: int) -> go.Figure:
    """Returns an empty bar chart, with room for a legend of one line for each of `count` series."""
    return _figure(height=200 + 20 * count, showlegend=True, xaxis_type="category", yaxis_rangemode="tozero")


def _figure(**layout: Any) -> go.Figure:
    return go.Figure(layout=LAYOUT).update_layout(**layout)


def _series(run: Run, metric: str) -> dict[str, Any]:
    """Returns a metric by step. Within a window of a long run, each episode weighs the same."""
    count = "episodes_unguided" if metric.endswith("_unguided") else "episodes"
    known = [(row["step"], row[metric], row[count]) for row in run.metrics if row.get(metric) is not None]
    points = np.array(known, dtype=np.float64).reshape(-1, 3)
    if len(points) > POINTS:
        windows = np.array_split(points, POINTS)
        points = np.array(
            [[*np.average(w[:, :2], 0, np.maximum(w[:, 2], 1)), w[:, 2].sum()] for w in windows]
        )
    series: dict[str, Any] = dict(zip(("x", "y", "customdata"), points.T.tolist(), strict=True))
    if count == "episodes_unguided":
        series["hovertemplate"] = "%{y:.3f} over %{customdata} episodes"
    if metric == "em_unguided":
        # A step may have very few such episodes. The samples of one question count as one.
        estimates = [asdict(proportion(em, n / run.settings.train.samples)) for _, em, n in points.tolist()]
        series |= _with_intervals(estimates)
        red, green, blue = hex_to_rgb(colour(run.colour))
        series["error_y"] |= {"width": 0, "color": f"rgba({red}, {green}, {blue}, 0.45)"}
    return series
