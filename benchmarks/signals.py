"""How often each control signal would fire on a finished run's scored episodes, and how often rightly.

The questions need `supporting_ids`. Stop is right if every supporting passage had been read, continue if one
had not, and expand if its target is supporting. The rules are replayed on the recorded novelties and gains,
so `key=value` tries other thresholds at no cost. A rule that fired at random would be right at the base rate.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from controller import rules
from controller.utility import utility
from deepcontrol.run_folder import RunFolder
from deepcontrol_core.config import load_settings
from deepcontrol_core.control import Candidate, Situation
from deepcontrol_core.evidence import Passage
from deepcontrol_core.records import SearchStep
from deepcontrol_core.settings import ControlSettings


def decisions(row: dict[str, Any], settings: ControlSettings) -> Iterator[tuple[str, bool, bool]]:
    """For each chance that a signal had: its name, whether it fires, and whether it should."""
    steps, supporting = [SearchStep(**step) for step in row["steps"]], set(row["supporting_ids"])
    for done, step in enumerate(steps, 1):
        ids = {corpus_id: number for number, (corpus_id, _, _) in enumerate(step.candidates)}
        candidates = [
            Candidate(Passage(i, i, "", "", 0, (i,)), novelty, gain) for i, novelty, gain in step.candidates
        ]
        guidance = rules.resolution(candidates, ids, set(), settings)
        for corpus_id, number in ids.items():
            yield "expand", guidance is not None and number in guidance.ids, corpus_id in supporting
        # Every step's end is put to both rules, as if the agent had searched again and as if it had answered.
        read = {item["corpus_id"] for turn in row["turns"][: step.turns[-1] + 1] for item in turn["shown"]}
        situation = Situation("search", steps[:done], rules.TURNS_TO_RECOVER, 0)
        utilities = [utility(past.novelty or 0, past.gain, settings) for past in steps[:done]]
        yield "stop", rules.should_stop(situation, utilities, settings), supporting <= read
        yield "continue", rules.should_continue(situation, utilities, settings), not supporting <= read


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN_OR_KEY=VALUE")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    settings = load_settings(None, [item for item in arguments.runs if "=" in item]).control
    folders = [RunFolder(Path(item)) for item in arguments.runs if "=" not in item]
    files = [file for folder in folders for file in folder.trajectory_files()]
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    rows = [row for row in rows if row["supporting_ids"] and row["mode"] != "autonomous"]
    if not rows:
        raise SystemExit("No scored episode has supporting_ids.")
    chances = [decision for row in rows for decision in decisions(row, settings)]
    counts = {}
    for signal in ("expand", "stop", "continue"):
        own = [(fires, should) for name, fires, should in chances if name == signal]
        fired, needed = (sum(pair[side] for pair in own) for side in (0, 1))
        counts[signal] = {"chances": len(own), "needed": needed, "fired": fired, "right": sum(map(all, own))}
    precision = {signal: c["right"] / c["fired"] if c["fired"] else None for signal, c in counts.items()}
    result = {"episodes": len(rows), "precision": precision, "counts": counts}
    print(json.dumps(result, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
