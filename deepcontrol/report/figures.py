"""The report's charts, as Plotly figures."""

from collections import defaultdict
from collections.abc import Sequence
from html import escape
from itertools import cycle
from typing import Any

import numpy as np
import plotly.graph_objects as go

from deepcontrol.evaluation.outcomes import OUTCOMES
from deepcontrol.evaluation.tables import parts
from deepcontrol.report.subjects import Run, Scored

# Okabe and Ito's, which stay apart for colour-blind readers.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"]
SHADES = ["#2a9d6f", "#8fd0b2", "#6b7280", "#b08ad6", "#d1495b", "#edae49", "#33658a", "#86bbd8", "#d5d9df"]
OUTCOME_COLOURS = dict(zip(OUTCOMES, SHADES, strict=True))
POINTS = 400  # on a curve; a longer run is averaged in windows
CURVES = {
    "reward": "Reward",
    "em": "Exact match (diamonds: validation)",
    "searches": "Searches an episode",
    "expansions": "Expansions an episode",
    "utility": "Utility of a search step",
    "violations": "Malformed turns an episode",
    "kl": "KL to the reference",
    "entropy": "Entropy",
}
GRID = {
    "gridcolor": "#eceef1",
    "zerolinecolor": "#d5d9df",
    "automargin": True,
    "exponentformat": "e",
    "title": {"standoff": 6, "font": {"size": 11}},
}
LAYOUT = {
    "template": {"layout": {"xaxis": GRID, "yaxis": GRID}},
    "font": {"family": "Inter, system-ui, sans-serif", "size": 11, "color": "#4b5563"},
    "margin": {"l": 8, "r": 8, "t": 8, "b": 8},
    "legend": {"orientation": "h", "y": 1, "yanchor": "bottom", "traceorder": "normal"},
    "height": 190,
}


def coloured(items: Sequence) -> zip:
    return zip(items, cycle(COLOURS))


def label(text: str) -> str:
    """Plotly reads a few HTML tags in any label."""
    return escape(text, quote=False)


def curves(runs: Sequence[Run]) -> dict[str, go.Figure]:
    figures = {}
    for metric, title in CURVES.items():
        if not any(row.get(metric) is not None for run in runs for row in run.metrics):
            continue
        figure = figures[title] = _figure(showlegend=False, hovermode="x unified", xaxis_title="Step")
        # The schedule lies on the lower axis, so that the curves are drawn over it.
        figure.update_layout(
            yaxis={"range": [0, 1], "side": "right", "showgrid": False, "tickvals": [0, 0.5, 1]},
            yaxis2={"overlaying": "y", "side": "left", "tickmode": "auto"},
            yaxis_tickfont_color="#b6bcc6",
        )
        for run, colour in coloured(runs):
            name = label(run.name)
            figure.add_scatter(
                **_series(run, "control_probability"),
                name=f"{name}: control",
                mode="lines",
                line={"width": 0, "shape": "hvh", "color": colour},
                fill="tozeroy",
                fillcolor=f"rgba(107, 114, 128, {0.13 / len(runs):.3f})",
            )
            mode = "lines" if len(run.metrics) > 30 else "lines+markers"
            style = {"line": {"color": colour, "width": 1.8}, "marker_size": 4, "yaxis": "y2"}
            figure.add_scatter(**_series(run, metric), name=name, mode=mode, **style)
            if metric == "em":
                marker = {
                    "color": "white",
                    "symbol": "diamond",
                    "size": 8,
                    "line": {"color": colour, "width": 2},
                }
                points = _series(run, "validation_em")
                figure.add_scatter(
                    **points, name=f"{name}: validation", mode="markers", marker=marker, yaxis="y2"
                )
    return figures


def utility_by_step(runs: Sequence[Run]) -> dict[str, go.Figure]:
    figures = {}
    for measure in ("novelty", "effectiveness", "utility") if any(run.searches for run in runs) else ():
        figure = figures[measure.capitalize()] = _figure(
            showlegend=False,
            yaxis_range=[-0.04, 1.04],
            xaxis={"title": "Search in the episode", "type": "category"},
        )
        for run, colour in coloured(runs):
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
                line_color=colour,
            )
    return figures


def scores(scored: Sequence[Scored]) -> dict[str, go.Figure]:
    figures = {}
    for score, title in (("em", "Exact match"), ("f1", "F1")) if scored else ():
        figure = figures[title] = _figure(
            height=250, showlegend=True, xaxis_type="category", yaxis_rangemode="tozero"
        )
        for each, colour in coloured(scored):
            estimates = {label(name): part[score] for name, part in parts(each.results)}
            value, low, high = np.array([[e["value"], e["low"], e["high"]] for e in estimates.values()]).T
            errors = {
                "array": list(high - value),
                "arrayminus": list(value - low),
                "thickness": 1,
                "width": 3,
            }
            figure.add_bar(
                x=list(estimates), y=list(value), error_y=errors, name=label(each.name), marker_color=colour
            )
    return figures


def outcomes(analyses: dict[str, dict[str, Any]]) -> go.Figure:
    figure = _figure(
        height=_height(analyses),
        barmode="stack",
        showlegend=True,
        xaxis={"tickformat": ".0%", "range": [0, 1]},
        yaxis={"autorange": "reversed", "type": "category", "ticksuffix": "  "},
    )
    counts = [analysis["outcomes"] for analysis in analyses.values()]
    for name, title in OUTCOMES.items():
        if any(each[name] for each in counts):
            shares = [each[name] / sum(each.values()) for each in counts]
            figure.add_bar(
                y=[label(subject) for subject in analyses],
                x=shares,
                text=[f"{share:.0%}" if share > 0.03 else "" for share in shares],
                customdata=[each[name] for each in counts],
                hovertemplate=f"{title}: %{{customdata}} episodes<extra></extra>",
                insidetextanchor="middle",
                textposition="inside",
                name=title,
                orientation="h",
                marker_color=OUTCOME_COLOURS[name],
            )
    return figure


def depth(analyses: dict[str, dict[str, Any]]) -> go.Figure:
    figure = _figure(height=_height(analyses), showlegend=True, xaxis_type="category")
    for (name, analysis), colour in coloured(list(analyses.items())):
        kinds = analysis["depth"]
        figure.add_bar(
            x=[label(kind) for kind in kinds],
            y=[part["searches"] for part in kinds.values()],
            customdata=[part["count"] for part in kinds.values()],
            hovertemplate="%{y:.2f} over %{customdata} questions",
            name=label(name),
            marker_color=colour,
        )
    return figure


def _height(analyses: dict[str, Any]) -> int:
    return 110 + 30 * max(len(analyses), 3)


def _figure(**layout: Any) -> go.Figure:
    return go.Figure(layout=LAYOUT).update_layout(**layout)


def _series(run: Run, metric: str) -> dict[str, list[float]]:
    known = [(row["step"], row[metric]) for row in run.metrics if row.get(metric) is not None]
    points = np.array(known, dtype=np.float64)
    if len(points) > POINTS:
        points = np.array([window.mean(0) for window in np.array_split(points, POINTS)])
    steps, values = points.reshape(-1, 2).T
    return {"x": steps.tolist(), "y": values.tolist()}
