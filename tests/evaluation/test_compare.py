import json

import numpy as np
import pytest
from scipy import stats
from typer.testing import CliRunner

import deepcontrol
from deepcontrol.cli import app
from deepcontrol.evaluation.setup import recipe
from deepcontrol.evaluation.statistics import estimate, mean_estimate, paired_difference
from deepcontrol.runs.folder import RunFolder
from deepcontrol_core.config import load_settings
from deepcontrol_core.errors import UserError
from tests.evaluation.recorded import make_run
from tests.evaluation.scripted import QUESTIONS, TOWNS


def test_an_interval_is_agresti_and_coulls():
    assert vars(estimate([1] * 81 + [0] * 182)) == pytest.approx(
        {"value": 0.308, "low": 0.2552, "high": 0.3663}, abs=1e-4
    )
    assert estimate([0] * 50).high > 0.05


def test_the_means_interval_covers_the_truth_95_times_in_100():
    rng, sets = np.random.default_rng(0), {125: 0.1, 500: 0.4, 60: 0.7}
    means = [mean_estimate([estimate(rng.beta(p, 1 - p, n)) for n, p in sets.items()]) for _ in range(2000)]
    assert 0.94 < np.mean([mean.low < 0.4 < mean.high for mean in means]) < 0.98


def test_one_seed_gives_the_paired_t_test():
    a, b = np.random.default_rng(0).integers(2, size=(2, 1, 80))
    ours, theirs = paired_difference([a], [b]), stats.ttest_rel(b[0], a[0])
    assert (ours.p, ours.low, ours.high) == pytest.approx((theirs.pvalue, *theirs.confidence_interval()))
    assert paired_difference([a], [a]).p == 1


def test_luck_with_seeds_is_not_taken_for_a_better_method():
    rng = np.random.default_rng(0)

    def system():
        return [rng.random((3, 2000)) < rng.normal(0.4, 0.03, (3, 1))]

    assert np.mean([paired_difference(system(), system()).p < 0.05 for _ in range(400)]) < 0.08


def test_runs_share_a_recipe_if_only_their_seed_or_machine_differs(tmp_path):
    def of(name, *overrides):
        with RunFolder(tmp_path / name).claim(load_settings(None, overrides)):
            return recipe(RunFolder(tmp_path / name))

    assert of("a") == of("b", "seed=1", "rollout.workers=2")
    assert (
        len({of("a"), of("c", "control.rho=0"), of("d", "train.steps=5"), of("e", "data.train=x.csv")}) == 4
    )


def test_seeds_are_pooled_and_questions_are_paired_by_content(evaluated):
    runs = [
        evaluated("plain", ["Ada"], training={"recipe": "x", "seed": 0}),
        evaluated("ours-0", ["Ada", "Bram"], QUESTIONS[::-1], {"recipe": "y", "seed": 0}),
        evaluated("ours-1", ["Ada", "Bram", "Cora"], training={"recipe": "y", "seed": 1}),
    ]
    plain, ours = json.loads(CliRunner().invoke(app, ["compare", *runs, "--json"]).stdout)["systems"]
    assert (plain["mean"]["em"], ours["mean"]["em"], ours["seeds"]) == (0.25, 0.625, ["ours-0", "ours-1"])
    expected = paired_difference([np.array([[1, 0, 0, 0]])], [np.array([[1, 1, 0, 0], [1, 1, 1, 0]])])
    assert ours["mean"]["em_difference"] == pytest.approx(vars(expected))
    assert "ours-0 (2 seeds)" in CliRunner().invoke(app, ["compare", *runs]).stdout
    assert len(deepcontrol.compare(runs[1:])["systems"]) == 2


def test_unshared_questions_are_counted_or_refused(evaluated, tmp_path):
    whole, half, rest = (
        evaluated("a", []),
        evaluated("b", [], QUESTIONS[:2]),
        evaluated("c", [], QUESTIONS[2:]),
    )
    assert "2 more are left out" in CliRunner().invoke(app, ["compare", whole, half]).stderr
    with pytest.raises(UserError, match="share no question"):
        deepcontrol.compare([half, rest])
    with pytest.raises(UserError, match="holds no evaluation"):
        deepcontrol.compare([whole, tmp_path])


def test_an_extended_run_stands_for_its_later_model(evaluated, tmp_path):
    for step, known in (3, []), (5, list(TOWNS)):
        evaluated(f"run/evaluations/{step}", known, training={"recipe": "r", "seed": 0, "step": step})
    assert deepcontrol.compare([evaluated("base", []), tmp_path / "run"])["systems"][1]["mean"]["em"] == 1
    with pytest.raises(UserError, match="needs two"):
        deepcontrol.compare(str(tmp_path / "run"))


def test_a_later_model_wins_even_if_its_questions_only_overlap(evaluated, tmp_path):
    make_run(tmp_path / "run", model_step=5)
    evaluated("run/evaluations/early", [], training={"recipe": "r", "seed": 0, "step": 3})
    base = evaluated("base", [])
    assert deepcontrol.compare([base, tmp_path / "run"])["systems"][1]["name"] == "early, step 3"
    evaluated("run/evaluations/late", list(TOWNS), QUESTIONS[:3], {"recipe": "s", "seed": 0, "step": 5})
    result = deepcontrol.compare([base, tmp_path / "run"])
    assert (result["questions"], result["systems"][1]["mean"]["em"]) == (3, 1)


def test_labels_name_and_separate_runs_with_the_same_settings(evaluated):
    runs = [
        evaluated(f"r{seed}", known, training={"recipe": "same", "seed": seed, "label": label})
        for seed, (label, known) in enumerate(
            [("old loss", []), ("old loss", ["Ada"]), ("new loss", list(TOWNS))]
        )
    ]
    systems = deepcontrol.compare(runs)["systems"]
    assert [(each["name"], each["seeds"], each["mean"]["em"]) for each in systems] == [
        ("old loss", ["r0", "r1"], 0.125),
        ("new loss", ["r2"], 1),
    ]
    assert [each["name"] for each in deepcontrol.compare(runs[:2])["systems"]] == [
        "old loss (r0)",
        "old loss (r1)",
    ]


def test_cut_predictions_are_refused_by_name(evaluated, tmp_path):
    runs, file = [evaluated("a", []), evaluated("b", ["Ada"])], tmp_path / "b" / "predictions.jsonl"
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:2]))
    with pytest.raises(UserError, match=r"b/predictions\.jsonl"):
        deepcontrol.compare(runs)


def test_pooling_weighs_each_question_and_the_mean_each_data_set(evaluated):
    rows = [row | {"data_source": "small" if "Ada" in row["question"] else "large"} for row in QUESTIONS]
    ours = deepcontrol.compare([evaluated("base", [], rows), evaluated("ours", ["Ada"], rows)])["systems"][1]
    assert (ours["mean"]["em"], ours["pooled"]["em_difference"]["value"]) == (0.5, 0.25)
