"""Reads what a run recorded as it trained: its metrics, its validations and a sample of its episodes."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from math import ceil
from pathlib import Path
from statistics import fmean

from deepcontrol.evaluation import summary
from deepcontrol.evaluation.folder import Row
from deepcontrol.evaluation.gains import key_stages, stage_name, stage_step
from deepcontrol.evaluation.outcomes import labelled_datasets, outcome
from deepcontrol.evaluation.statistics import estimate
from deepcontrol.report.reading import Reader
from deepcontrol.report.sampling import by_outcome, spread
from deepcontrol.runs.folder import RunFolder
from deepcontrol.runs.validations import Validations, stage_of

STEPS = 24  # at most this many steps' trajectories are read, and about as many validations
STEP_EPISODES = 512
LATE = 0.25  # the error analysis of training covers this last share of the steps that were read


@dataclass(frozen=True)
class Episodes:
    """One source of the trajectory browser: a run's training, one of its validations, or an evaluation."""

    name: str
    sample: list[Row]  # each has an `outcome`, and its `line` in its file
    total: int
    analysis: Row | None  # of unguided episodes


class History:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.reader = folder, Reader(folder.path)
        self.settings = folder.settings()
        self.validations = Validations(folder.path)
        self.files = {stage_step(file.stem): file for file in folder.trajectory_files()}
        rows = self.reader.rows(folder.metrics) if folder.metrics.exists() else ()
        self.metrics = [self._completed(row) for _, row in rows]

    def validation_scores(self) -> dict[str, Row]:
        """Returns EM by stage, pooled as in the verdict. An older run's has no interval."""
        stored, scores = self.validations.stages(), {}
        for row in self.metrics:
            if row.get("validation_em") is not None and stage_of(row["step"]) not in stored:
                scores[stage_of(row["step"])] = {"value": row["validation_em"]}
        for stage in {*key_stages(stored), *spread(stored, STEPS)}:
            if rows := self._whole(self._validation_file(stage)):
                scores[stage] = asdict(estimate([row["em"] for row in rows]))
        return scores

    def validation_episodes(self, count: int) -> list[Episodes]:
        """Returns the validations that the gains compare, with `count` episodes among them."""
        stages, found = key_stages(self.validations.stages()), []
        for stage in stages:
            rows = self._with_outcomes(self._episodes(self._validation_file(stage)))
            sample = sorted(by_outcome(rows, ceil(count / len(stages))), key=lambda row: row["line"])
            found.append(Episodes(f"validation of {stage_name(stage)}", sample, len(rows), _analysis(rows)))
        return found

    def training_episodes(self, count: int) -> tuple[Episodes, list[tuple[int, Row]]]:
        """Returns `count` episodes, and the scored searches of all that were read, each with its place."""
        counts = {row["step"]: row["episodes"] for row in self.metrics}
        steps = spread(list(self.files), STEPS)[::-1]
        rows = self._with_outcomes(
            [
                row | {"step": step}
                for step in steps
                for row in self._episodes(self.files[step], counts.get(step, 0), STEP_EPISODES)
            ]
        )
        sample = [
            row
            for step in steps
            for row in spread([row for row in rows if row["step"] == step], ceil(count / len(steps)))
        ]
        late = steps[: ceil(len(steps) * LATE)]
        analysis = _analysis([row for row in rows if row["step"] in late and _is_unguided(row)])
        searches = [(n, s) for row in rows for n, s in enumerate(row["steps"], 1) if s["utility"] is not None]
        return Episodes("training", sample, sum(counts.values()), analysis), searches

    def _completed(self, row: Row) -> Row:
        """Adds the guided share to a step's metrics, and the unguided scores if the run did not log them."""
        episodes, unguided = row["episodes"], row["episodes"] - row["controlled"]
        row = row | {"guided_share": row["controlled"] / episodes if episodes else None}
        if "episodes_unguided" in row or not unguided:
            return row
        if unguided == episodes:
            rows = [row]
        else:
            file = self.files.get(row["step"])
            rows = [r for r in (self._whole(file, episodes) if file else ()) if _is_unguided(r)]
        means = {f"{name}_unguided": fmean(r[name] for r in rows) for name in ("reward", "em") if rows}
        return row | means | {"episodes_unguided": unguided}

    def _whole(self, file: Path, at_least: int = 1) -> list[Row]:
        """Returns the scores in a file, or none if it is damaged, since a part would give a wrong mean."""
        reader = Reader(self.folder.path)
        rows = [row for _, row in reader.rows(file, at_least, scores_only=True) if _was_scored(row)]
        self.reader.damaged |= reader.damaged
        return [] if reader.damaged else rows

    def _episodes(self, file: Path, at_least: int = 1, limit: int | None = None) -> list[Row]:
        rows = islice(self.reader.rows(file, at_least), limit)
        return [row | {"line": line} for line, row in rows if _was_scored(row)]

    def _with_outcomes(self, rows: Sequence[Row]) -> list[Row]:
        kind, labelled = self.settings.protocol.kind, labelled_datasets(rows)
        return [row | {"outcome": outcome(row, kind, labelled)} for row in rows]

    def _validation_file(self, stage: str) -> Path:
        return self.validations.folder / f"{stage}.jsonl"


def _analysis(rows: Sequence[Row]) -> Row | None:
    return summary.analysis([summary.brief(row, row["outcome"]) for row in rows]) if rows else None


def _is_unguided(row: Row) -> bool:
    return row["mode"] != "controlled"


def _was_scored(row: Row) -> bool:
    """An episode that a service failed is neither scored nor trained on."""
    return not row["end"].endswith("_failed")
