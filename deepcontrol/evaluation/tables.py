"""Results as rows of text, the header first, for the terminal and the report alike."""

from collections.abc import Iterator
from typing import Any

from deepcontrol.evaluation.outcomes import OUTCOMES

Table = list[list[str]]
SCORES = {"em": "EM", "f1": "F1", "judged": "Judged"}
TRUST = {
    "citation_precision": "Cited ids that support the answer",
    "abstained_rightly": "Abstained, where there is no answer",
    "abstained_wrongly": "Abstained, where there is one",
}
COSTS = {"searches": "Searches", "expansions": "Expands", "tokens": "Tokens", "sampled_tokens": "Written"}


def interval(estimate: dict[str, float], sign: str = "") -> str:
    return "{:{s}.3f} [{:{s}.3f}, {:{s}.3f}]".format(*(estimate[k] for k in ("value", "low", "high")), s=sign)


def score_table(results: dict[str, Any]) -> Table:
    scores = _scores(results["mean"])
    rows = [["Data set", "Questions", *(f"{title} [95%]" for title in scores.values()), *COSTS.values()]]
    for name, part in parts(results):
        costs = [f"{part[cost]:,.{0 if 'tokens' in cost else 2}f}" for cost in COSTS]
        rows.append([name, f"{part['count']:,}", *(interval(part[score]) for score in scores), *costs])
    return rows


def outcome_table(results: dict[str, Any]) -> Table:
    total = sum(results["outcomes"].values())
    counted = ((name, count) for name, count in results["outcomes"].items() if count)
    return [["Outcome", "Episodes", "Share"]] + [
        [OUTCOMES[k], f"{n:,}", f"{n / total:.1%}"] for k, n in counted
    ]


def depth_table(results: dict[str, Any]) -> Table:
    return [["Kind of question", "Questions", "Searches", "EM"]] + [
        [kind, f"{part['count']:,}", f"{part['searches']:.2f}", f"{part['em']:.3f}"]
        for kind, part in results["depth"].items()
    ]


def trust_table(results: dict[str, Any]) -> Table:
    rates = results.get("trust", {}).items()
    return [["Rate", "Episodes", "Mean"]] + [
        [TRUST[k], f"{r['count']:,}", f"{r['value']:.1%}"] for k, r in rates
    ]


def _scores(part: dict[str, Any]) -> dict[str, str]:
    return {score: title for score, title in SCORES.items() if score in part}


def comparison_table(comparison: dict[str, Any]) -> Table:
    scores = _scores(comparison["systems"][0]["mean"])
    rows = [
        [
            "System",
            "Data set",
            *(cell for title in scores.values() for cell in (title, "Difference [95%]", "p")),
        ]
    ]
    for system in comparison["systems"]:
        label = system["name"] + (f" ({len(system['seeds'])} seeds)" if len(system["seeds"]) > 1 else "")
        for name, part in parts(system):
            rows.append([label, name])
            for score in scores:
                gap = part.get(f"{score}_difference")
                test = [interval(gap, "+"), f"{gap['p']:.2g}"] if gap else ["baseline", ""]
                rows[-1] += [f"{part[score]:.3f}", *test]
            label = ""
    return rows


def parts(results: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the data sets and, if there are several, their mean. A comparison also pools their questions."""
    yield from results["datasets"].items()
    if len(results["datasets"]) > 1:
        yield "Mean", results["mean"]
        if "pooled" in results:
            yield "Pooled", results["pooled"]


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in table
    )
