import pytest
from scipy import stats

from deepcontrol.evaluation.gains import describe_gains, training_gains
from deepcontrol.runs.folder import RunFolder
from tests.evaluation.scripted import write_rows


def validated(folder, stages, count=40):
    """Returns a run whose stages each answered the questions with these numbers."""
    for stage, known in stages.items():
        rows = [
            {
                "question": f"Q{n}?",
                "golden_answers": ["a"],
                "data_source": "ab"[n < 9],
                "em": float(n in known),
            }
            for n in range(count)
        ]
        write_rows(folder / "validations" / f"{stage}.jsonl", rows[::-1] if stage == "base" else rows)
    return RunFolder(folder)


def test_the_gains_are_paired_tests_that_add_up(tmp_path):
    stages = {"base": range(4), "warm-start": range(20), "step-000002": [], "step-000010": range(1, 23)}
    gains = training_gains(validated(tmp_path, stages))
    assert (gains.total.before, gains.total.after) == (0.1, 0.55)
    assert [part.difference.value for part in gains.parts.values()] == pytest.approx([0.45, 0.4, 0.05])
    test = stats.ttest_rel([float(0 < n < 23) for n in range(40)], [float(n < 4) for n in range(40)])
    assert (gains.total.difference.low, gains.total.difference.high) == pytest.approx(
        test.confidence_interval()
    )
    headline, total, warm_start, rl, _ = describe_gains(gains).splitlines()
    assert headline == "Training helped." and "base model to step 10" in total
    assert warm_start.endswith("a gain") and rl.endswith("could be chance")


@pytest.mark.parametrize(
    ("stages", "headline"),
    [
        ({"base": range(10), "step-000003": range(2, 14)}, "No gain is shown"),
        ({"base": range(30), "step-000003": range(5)}, "Training made the model worse."),
        ({"base": [], "warm-start": range(30)}, "Training helped."),
        ({"base": range(30)}, "Cannot tell whether training helped. No trained model"),
        (
            {"step-000003": [], "step-000006": range(40)},
            "Cannot tell whether training helped. The run holds no",
        ),
        ({}, "Cannot tell"),
    ],
)
def test_a_gain_is_claimed_only_if_its_interval_is_above_zero(tmp_path, stages, headline):
    assert describe_gains(training_gains(validated(tmp_path, stages))).startswith(headline)


def test_a_damaged_validation_is_named(tmp_path):
    run = validated(tmp_path, {"base": [], "step-000003": range(40)})
    file = tmp_path / "validations" / "base.jsonl"
    file.write_text(file.read_text()[:-20])
    assert "validations/base.jsonl is damaged" in describe_gains(training_gains(run))


@pytest.mark.parametrize(("count", "verdict"), [(5, "unclear"), (6, "helped")])
def test_a_clean_sweep_of_a_few_questions_follows_the_sign_test(tmp_path, count, verdict):
    run = validated(tmp_path, {"base": [], "step-000001": range(count)}, count)
    assert training_gains(run).verdict == verdict
