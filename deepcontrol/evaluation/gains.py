"""Answers "did training help?" from a run's validations, with the paired test that `compare` uses."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Literal

from deepcontrol.evaluation.pairing import ByQuestion, by_question, mean_score, score_arrays, shared_questions
from deepcontrol.evaluation.statistics import Difference, paired_difference
from deepcontrol.evaluation.summary import scores_in
from deepcontrol.evaluation.tables import SCORES, Table, interval
from deepcontrol.runs.folder import RunFolder
from deepcontrol.runs.validations import BASE, WARM_START, Validations
from deepcontrol_core.errors import UserError

type Verdict = Literal["helped", "hurt", "unclear", "unknown"]
HEADLINES: dict[Verdict, str] = {
    "helped": "Training helped.",
    "hurt": "Training made the model worse.",
    "unclear": "No gain is shown: the 95% interval of the change includes zero.",
    "unknown": "Cannot tell whether training helped.",
}
WORDS: dict[Verdict, str] = {"helped": "a gain", "hurt": "a loss", "unclear": "could be chance"}


@dataclass(frozen=True)
class Gain:
    """The change in score between two stages of a run."""

    start: str  # the stages, as `Validations` names them
    end: str
    before: float
    after: float
    difference: Difference

    @property
    def verdict(self) -> Verdict:
        return "helped" if self.difference.low > 0 else "hurt" if self.difference.high < 0 else "unclear"


@dataclass(frozen=True)
class Gains:
    """A run's gains, all on the same questions, so the warm start's and RL's add up to the total."""

    total: Gain | None = None  # from the base model to the last stage that was validated
    warm_start: Gain | None = None
    rl: Gain | None = None
    questions: int = 0
    reason: str = ""  # why there is no total
    score: str = "em"  # or `judged`, in a run with a judge

    @property
    def verdict(self) -> Verdict:
        return self.total.verdict if self.total else "unknown"

    @property
    def headline(self) -> str:
        return f"{HEADLINES[self.verdict]} {self.reason}".strip()

    @property
    def basis(self) -> str:
        return f"Paired on {self.questions:,} validation questions, greedy and unguided."

    @property
    def parts(self) -> dict[str, Gain]:
        """Returns the gains by name. A run with a single phase has only that one, which is its total."""
        phases = {name: gain for name, gain in (("Warm start", self.warm_start), ("RL", self.rl)) if gain}
        return ({"Total": self.total} if self.total and len(phases) > 1 else {}) | phases


def training_gains(run: RunFolder) -> Gains:
    """Returns the paired gains, or the reason why the run's validations do not tell."""
    validations = Validations(run.path)
    stored = validations.stages()
    if BASE not in stored:
        return Gains(reason="The run holds no validation from before training.")
    if len(stored) == 1:
        return Gains(reason="No trained model has been validated yet.")
    stages, last = key_stages(stored), stored[-1]
    try:
        rows = {stage: _read_stage(validations, stage) for stage in stages}
    except UserError as error:
        return Gains(reason=str(error))
    if not (datasets := shared_questions(list(rows.values()))):
        return Gains(reason="Its validations before and after training share no question.")
    pooled = [key for keys in datasets.values() for key in keys]  # as `validation_em` pools them
    score = (
        "judged" if "judged" in scores_in(row for each in rows.values() for row in each.values()) else "em"
    )
    scores = {stage: score_arrays([rows[stage]], [pooled], score) for stage in stages}

    def gain(start: str, end: str) -> Gain:
        before, after = scores[start], scores[end]
        return Gain(start, end, mean_score(before), mean_score(after), paired_difference(before, after))

    return Gains(
        total=gain(BASE, last),
        warm_start=gain(BASE, WARM_START) if WARM_START in stages else None,
        rl=gain(stages[-2], last) if last != WARM_START else None,
        questions=len(pooled),
        score=score,
    )


def describe_gains(gains: Gains) -> str:
    """Returns a few plain lines. They claim a gain only where its whole interval is above zero."""
    lines = [
        "  {} ({}): {score} {}, {}, {}".format(*row, score=SCORES[gains.score])
        for row in gains_table(gains)[1:]
    ]
    return "\n".join([gains.headline, *lines, gains.basis]) if lines else gains.headline


def gains_table(gains: Gains) -> Table:
    return [["Part", "Stages", SCORES[gains.score], "Change [95%]", "Verdict"]] + [
        [
            name,
            f"{stage_name(gain.start)} to {stage_name(gain.end)}",
            f"{gain.before:.3f} to {gain.after:.3f}",
            interval(asdict(gain.difference), "+"),
            WORDS[gain.verdict],
        ]
        for name, gain in gains.parts.items()
    ]


def key_stages(stages: Sequence[str]) -> list[str]:
    """Returns the stages that the gains compare: the base model, the warm start and the last."""
    return [stage for stage in stages if stage in (BASE, WARM_START, stages[-1])]


def _read_stage(validations: Validations, stage: str) -> ByQuestion:
    with suppress(OSError, ValueError, KeyError, TypeError, UserError):
        if rows := by_question(validations.read(stage)):
            return rows
    raise UserError(f"Its file {validations.folder.name}/{stage}.jsonl is damaged.")


def stage_name(stage: str) -> str:
    return {BASE: "base model", WARM_START: "warm start"}.get(stage) or f"step {stage_step(stage):,}"


def stage_step(stage: str) -> int:
    """Returns the RL steps that a stage has had."""
    return 0 if stage in (BASE, WARM_START) else int(stage.removeprefix("step-"))
