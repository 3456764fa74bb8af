"""How often each control signal fires, and how often rightly, on questions with `supporting_ids`.

Stop is right if every supporting passage had been read, continue if one had not, and expand if its target is
supporting. The rules are replayed on recorded scores, so `control.KEY=VALUE` tries other thresholds for free.

A SOURCE is a run's folder or a recording. With --questions it is a model, whose episodes are first recorded
to --out. With none, it is the warm start of `benchmarks.learning` on its held-out questions.
"""

import argparse
import json
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any

from scipy.stats import mannwhitneyu

from benchmarks.common import FOLDER, PAPER
from controller import rules
from controller.utility import effectiveness, utility
from deepcontrol.agent.source import standalone_settings
from deepcontrol.runs.folder import RunFolder
from deepcontrol_core.config import load_settings
from deepcontrol_core.control import Candidate, Situation
from deepcontrol_core.evidence import Passage
from deepcontrol_core.questions import read_questions
from deepcontrol_core.records import Question, SearchStep
from deepcontrol_core.scores import contains_answer
from deepcontrol_core.settings import ControlSettings

SIGNALS = ("expand", "stop", "continue")


@dataclass(frozen=True)
class Moment:
    """The end of a step. It is put to both extent rules, as if the agent searched and as if it answered."""

    row: dict[str, Any]
    steps: list[SearchStep]  # so far

    def read(self, steps: int = 0) -> list[dict[str, Any]]:
        """The passages shown by the end of this step, or of one so many before."""
        end = self.steps[-1 - steps].turns[-1] + 1 if steps < len(self.steps) else 0
        return [item for turn in self.row["turns"][:end] for item in turn["shown"] if item["corpus_id"]]

    def missing(self, steps: int = 0) -> set[str]:
        return set(self.row["supporting_ids"]) - {item["corpus_id"] for item in self.read(steps)}


Advice = tuple[set[str], bool, bool]  # passages to open, whether to stop, whether to continue


def by_utility(settings: ControlSettings, moment: Moment) -> Advice:
    step = moment.steps[-1]
    candidates = [
        Candidate(Passage(i, i, "", "", 0, ()), new, gain, step.base_score + gain, i in step.bridges)
        for i, new, gain in step.candidates
    ]
    candidates = [replace(c, is_bridge=c.is_bridge and settings.bridges) for c in candidates]
    situation = Situation("search", moment.steps, rules.TURNS_TO_RECOVER, 0)
    utilities = [utility(past.novelty or 0, past.gain, settings) for past in moment.steps]
    return (
        {target.passage.id for target in rules.targets(candidates, settings)},
        rules.should_stop(situation, utilities, settings),
        rules.should_continue(situation, utilities, settings),
    )


def by_paper(settings: ControlSettings, moment: Moment) -> Advice:
    steps = []
    for step, extra in zip(moment.steps, moment.row["extras"], strict=False):
        raw = extra["paper_novelty"]
        candidates = [(i, raw[i], gain) for i, _, gain in step.candidates]
        steps.append(replace(step, novelty=fmean(raw.values() or [0]), candidates=candidates))
    return by_utility(settings, replace(moment, steps=steps))


def by_gold_string(moment: Moment) -> Advice:
    has_answer = any(contains_answer(item["text"], moment.row["golden_answers"]) for item in moment.read())
    return set(moment.row["extras"][len(moment.steps) - 1]["with_answer"]), has_answer, not has_answer


def judge(moments: list[Moment], advise: Callable[[Moment], Advice]) -> dict[str, dict[str, Any]]:
    chances: dict[str, list[tuple[bool, bool]]] = defaultdict(list)  # whether it fired, and should have
    for moment in moments:
        targets, stop, resume = advise(moment)
        chances["expand"] += [
            (i in targets, i in moment.missing(1)) for i, _, _ in moment.steps[-1].candidates
        ]
        chances["stop"].append((stop, not moment.missing()))
        chances["continue"].append((resume, bool(moment.missing())))
        # A lenient reading of "seen": a search has listed each, if only by its summary.
        listed = set(moment.row["supporting_ids"]) <= {i for step in moment.steps for i in step.corpus_ids}
        chances["stop_if_listed"].append((stop, listed))
        chances["continue_if_unlisted"].append((resume, not listed))
    result = {}
    for signal in (*SIGNALS, "stop_if_listed", "continue_if_unlisted"):
        fired, needed = (sum(pair[side] for pair in chances[signal]) for side in (0, 1))
        right = sum(map(all, chances[signal]))
        result[signal] = {
            "chances": len(chances[signal]),
            "needed": needed,
            "fired": fired,
            "right": right,
            "precision": right / fired if fired else None,
            "recall": right / needed if needed else None,
            "at_random": needed / len(chances[signal]) if needed else None,  # whatever the rate of firing
        }
    return result


def areas(moments: list[Moment], settings: ControlSettings) -> dict[str, float | None]:
    """The AUC of each score for "this step read a supporting passage that was still missing"."""
    scores: dict[str, Callable[[SearchStep], float]] = {
        "utility": lambda step: utility(step.novelty or 0, step.gain, settings),
        "novelty": lambda step: step.novelty or 0,
        "effectiveness": lambda step: effectiveness(step.gain, settings),
    }
    yes, no = (
        [m.steps[-1] for m in moments if (m.missing() != m.missing(1)) == side] for side in (True, False)
    )
    return {
        name: mannwhitneyu([*map(score, yes)], [*map(score, no)]).statistic / len(yes) / len(no)
        if yes and no
        else None
        for name, score in scores.items()
    }


def sample(file: str, limit: int) -> list[Question]:
    """From each data set in turn."""
    groups = defaultdict(list)
    for question in random.Random(0).sample(questions := read_questions(file), len(questions)):
        groups[question.data_source].append(question)
    return [q for q in chain(*zip_longest(*groups.values())) if q and q.supporting_ids][:limit]


def episode_files(arguments: argparse.Namespace, sources: list[str], others: list[str]) -> Iterator[Path]:
    if sources and not arguments.questions:
        for source in map(Path, sources):
            yield from RunFolder(source).trajectory_files() if source.is_dir() else [source]
        return
    from benchmarks.learning.signals_record import record
    from benchmarks.learning.start import Start

    if arguments.questions:
        settings, questions = (
            standalone_settings(sources[0], others),
            sample(arguments.questions, arguments.limit),
        )
        settings = replace(settings, rollout=replace(settings.rollout, temperature=arguments.temperature))
    else:
        settings, questions = (start := Start(FOLDER)).settings(others), start.test[: arguments.limit]
        settings = replace(
            settings, retrieval=replace(settings.retrieval, index=str(start.index("bm25", True)))
        )
    out = arguments.out or FOLDER / "signals.jsonl"
    record(settings, questions, out)
    yield out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("items", nargs="*", metavar="SOURCE_OR_KEY=VALUE")
    parser.add_argument("--questions")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_intermixed_args()
    sources = [item for item in arguments.items if "=" not in item]
    if arguments.questions and not (arguments.out and len(sources) == 1):
        parser.error("--questions needs one model, and --out for the recording.")
    control = [item for item in arguments.items if item.startswith("control.")]
    settings = load_settings(None, control).control
    files = episode_files(arguments, sources, [i for i in arguments.items if i not in sources + control])
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    rows = [row for row in rows if row["supporting_ids"] and row["mode"] != "autonomous"]
    if not rows:
        raise SystemExit("No scored episode has supporting_ids.")
    moments = [
        Moment(row, [SearchStep(**step) for step in row["steps"][: count + 1]])
        for row in rows
        for count in range(len(row["steps"]))
    ]
    ours = judge(moments, partial(by_utility, settings))
    result = {
        "episodes": len(rows),
        "precision": {signal: ours[signal]["precision"] for signal in SIGNALS},
        "auc": areas(moments, settings),
        "counts": ours,
    }
    if all("extras" in row for row in rows):
        result["paper"] = judge(moments, partial(by_paper, PAPER))
        result["gold_string"] = judge(moments, by_gold_string)
    print(json.dumps(result, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
