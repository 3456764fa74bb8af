import html
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import deepcontrol
from deepcontrol.evaluation import tables
from deepcontrol.evaluation.statistics import estimate
from deepcontrol.report import subjects
from deepcontrol.report.settings import settings_tables
from deepcontrol.runs.validations import Validations
from deepcontrol_core.errors import UserError
from learner.samples import Sample
from tests.evaluation.recorded import episode, log_step, make_run, steered, validate
from tests.evaluation.scripted import QUESTIONS, TOWNS, read_rows

FIRST_RELEASE = Path(__file__).parents[1] / "system" / "format-1.tar.xz"


class Page:
    def __init__(self, file):
        self.source = file.read_text(encoding="utf-8")
        self.body, _, rest = self.source.partition('<script id="data" type="application/json">')
        self.data = json.loads(rest.partition("</script>")[0])

    def section(self, name):
        return self.body.partition(f'id="{name}"')[2].partition("</section>")[0]

    def table(self, name):
        rows = re.findall("<tr>(.*?)</tr>", self.section(name))
        return [[html.unescape(cell) for cell in re.findall("<t[dh] .*?>(.*?)</t", row)] for row in rows]

    def traces(self, group, index):
        return self.data["figures"][group][index]["data"]


@pytest.fixture
def report(tmp_path):
    return lambda *paths: Page(deepcontrol.write_report(paths, tmp_path / "report.html"))


@pytest.fixture
def run(tmp_path):
    """Returns a run whose guided episodes are always right, while its unguided ones improve."""
    run = make_run(tmp_path / "run")
    guided = [episode("Guided?", mode="controlled")] * 4
    log_step(run, 1, guided)
    log_step(
        run,
        2,
        [*guided, episode("Alone?", False), *[episode("Watched?", n < 1, "monitored") for n in range(3)]],
    )
    log_step(run, 3, [episode("Alone?", n < 3) for n in range(4)])
    return run


def test_the_page_first_says_whether_training_helped(run, report):
    assert "Cannot tell whether training helped." in report(run.path).section("result")
    for stage, right in {"base": 3, "warm-start": 15, "step-000003": 18}.items():
        validate(run, stage, right)
    page = report(run.path)
    assert re.search('<section id="(.*?)"', page.body)[1] == "result"
    assert "Training helped." in page.section("result")
    assert [(row[0], row[2], row[4]) for row in page.table("result")[1:]] == [
        ("Total", "0.100 to 0.600", "a gain"),
        ("Warm start", "0.100 to 0.500", "a gain"),
        ("RL", "0.500 to 0.600", "could be chance"),
    ]
    (curve,) = page.traces("headline", 0)
    assert (curve["x"], curve["y"]) == (["base model", "warm start", "step 3"], [0.1, 0.5, 0.6])


def test_the_validation_curve_pools_data_sets_as_the_verdict_does(run, report):
    rare = episode("Which shrub?", right=False)
    rare.request = replace(rare.request, question=replace(rare.request.question, data_source="shrubs"))
    for stage in ("base", "step-000003"):
        Validations(run.path).write(stage, [rare, *(episode(f"Tree {n}?") for n in range(3))])
    page = report(run.path)
    assert page.table("result")[1][2] == "0.750 to 0.750"
    assert page.traces("headline", 0)[0]["y"] == [0.75, 0.75]


def test_the_curve_is_unguided_and_its_shading_is_the_real_share(run, report):
    log_step(run, 4, [episode("New?")] * 2, reward_unguided=0.9, em_unguided=1.0, episodes_unguided=2)
    page = report(run.path)
    (share, em), (_, reward) = page.traces("headline", 0), page.traces("curves", 0)
    assert em["y"] == [0.25, 0.75, 1]
    assert em["error_y"]["arrayminus"][-1] == pytest.approx(1 - estimate([1, 1]).low)
    assert (reward["x"], reward["y"]) == ([2, 3, 4], [0.25, 0.75, 0.9])
    assert share["y"] == [1, 0.5, 0, 0]


def test_a_trained_run_has_a_verdict_and_an_unguided_curve(smoke_run, report):
    page = report(smoke_run.path)
    unguided = [
        [row["reward"] for row in read_rows(file) if row["mode"] != "controlled"]
        for file in smoke_run.trajectory_files()
    ]
    expected = [sum(rewards) / len(rewards) for rewards in unguided if rewards]
    assert page.traces("curves", 0)[1]["y"] == pytest.approx(expected)
    assert "damaged" not in page.body.partition("<main>")[2]


def test_a_run_of_the_first_release_has_a_report(report, tmp_path):
    shutil.unpack_archive(FIRST_RELEASE, tmp_path, filter="data")
    page = report(tmp_path / "run")
    assert "no validation from before training" in page.section("result") and not page.section("damaged")
    assert page.traces("headline", 0)[0]["x"] == ["step 2"]


def test_the_paired_test_is_that_of_compare(evaluated, report, tmp_path):
    run = make_run(tmp_path / "run", model_step=5)
    evaluated("run/evaluations/early", [], training={"recipe": "r", "seed": 0, "step": 3})
    evaluated("run/evaluations/late", list(TOWNS), training={"recipe": "s", "seed": 0, "step": 5})
    paths = [run.path, evaluated("base", ["Ada"], QUESTIONS[:3])]
    page = report(*paths)
    assert page.table("comparisons") == tables.comparison_table(deepcontrol.compare(paths))
    assert [row[2] for row in page.table("comparisons")[1:]] == ["1.000", "0.333"]
    assert "1 more are left out" in page.section("comparisons")
    assert "early, step 3 is in no paired test" in page.section("comparisons")
    apart = report(paths[1], evaluated("other", [], QUESTIONS[3:]))
    assert "other is in no paired test: it has no question in common" in apart.section("comparisons")


def test_every_setting_that_differs_is_shown_without_its_whole_path(report, tmp_path):
    common = "data.validation=/home/kim/held.csv"
    first = make_run(tmp_path / "a" / "x" / "run", "data.train=/home/kim/v1/q.csv", "dtype=float32", common)
    second = make_run(tmp_path / "b" / "x" / "run", "data.train=/home/kim/v2/q.csv", "dtype=bfloat16", common)
    page = report(first.path, second.path)
    assert page.table("settings")[:4] == [
        ["Setting", "a/x/run", "b/x/run"],
        ["dtype", "float32", "bfloat16"],
        ["data.train", "v1/q.csv", "v2/q.csv"],
        ["Setting", "Value"],
    ]
    assert "/home/kim" not in page.source and str(tmp_path) not in page.source
    services = {name: {"retrieval.address": f"http://{name}.internal"} for name in "ab"}
    assert settings_tables(services)["different"][1] == ["retrieval.address", "(address 1)", "(address 2)"]


@pytest.mark.parametrize(
    ("imitation", "overruled"), [(3, ["dropped", "dropped"]), (0, ["dead-end", "untrained"])]
)
def test_a_turn_is_called_trained_on_only_if_the_learner_used_it(report, tmp_path, imitation, overruled):
    run, trajectory = make_run(tmp_path / "run", f"learner.imitation={imitation}"), steered("Why?")
    log_step(run, 1, [trajectory])
    turns = report(run.path).data["episodes"][0]["turns"]
    assert [turn["use"] for turn in turns] == ["trained", *overruled, "trained"]
    trained = sum(turn["end"] - turn["start"] for turn in turns if turn["use"] in ("trained", "dead-end"))
    assert trained == Sample.of(trajectory, imitation > 0).mask().sum()


def test_a_run_has_one_colour_in_every_chart(evaluated, report, run, tmp_path):
    second = make_run(tmp_path / "second")
    log_step(second, 1, [episode("Alone?")])
    evaluated("second/evaluations/second-scored", [])
    page, colours = report(evaluated("outside", []), run.path, second.path), {}
    for trace in (t for group in page.data["figures"].values() for figure in group for t in figure["data"]):
        style = trace.get("line") or trace["marker"]
        colours.setdefault(re.match(r"\w+", trace["name"])[0], set()).add(style["color"])
    assert [len(used) for used in colours.values()] == [1, 1, 1] and len(set.union(*colours.values())) == 3


@pytest.mark.parametrize("cut", [lambda text: text[:-40], lambda text: text[: text.rindex('{"id"')]])
def test_a_cut_trajectory_file_is_named_and_the_rest_is_kept(run, report, cut, capsys):
    file = run.trajectories / "step-000002.jsonl"
    file.write_text(cut(file.read_text()))
    page = report(run.path)
    assert "run: trajectories/step-000002.jsonl" in page.section("damaged")
    assert "step-000002.jsonl is damaged" in capsys.readouterr().err
    assert len(page.data["episodes"]) == 4 + 7 + 4
    assert page.traces("headline", 0)[1]["x"] == [3]  # a part of step 2 would give a wrong mean


def test_other_damaged_files_are_named_too(run, evaluated, report):
    validate(run, "base", 3)
    for name in ("one", "two"):
        evaluated(f"run/evaluations/{name}", [])
    names = ["metrics.jsonl", "validations/base.jsonl", "evaluations/one/trajectories.jsonl"]
    for file in (run.path / name for name in [*names, "evaluations/two/results.json"]):
        file.write_text(file.read_text()[:-30])
    page = report(run.path)
    assert re.findall("<li>(.*?)</li>", page.body) == [
        "run: evaluations/two",
        "run: metrics.jsonl",
        "run: validations/base.jsonl",
        "one: trajectories.jsonl",
    ]
    assert page.table("scores")[1][:3] == ["one", "q", "4"]


def test_only_a_report_is_replaced(run, tmp_path):
    out = tmp_path / "index.html"
    head = '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
    head += "<title>mine · DeepControl</title>\n"
    for theirs in ("<h1>My thesis</h1>", f"{head}<style>p {{ color: red }}</style>"):
        out.write_text(theirs, encoding="utf-8")
        with pytest.raises(UserError, match="not a DeepControl report"):
            deepcontrol.write_report([run.path], out)
        assert out.read_text(encoding="utf-8") == theirs
    out.write_text(f"\n{head}<style>:root {{\n  --ink: #1c2430; --soft: #66707e; }}", encoding="utf-8")
    for _ in ("the first release's", "this release's"):
        assert "Did training help?" in Page(deepcontrol.write_report([run.path], out)).body


def test_a_long_run_is_sampled(run, report, monkeypatch):
    steps, last, episodes = 2000, run.read_metrics()[-1], (run.trajectories / "step-000003.jsonl").read_text()
    run.metrics.write_text("".join(json.dumps(last | {"step": n}) + "\n" for n in range(1, steps + 1)))
    for step in range(10, steps + 1, 10):
        (run.trajectories / f"step-{step:06d}.jsonl").write_text(episodes)
    monkeypatch.setattr(subjects, "EPISODES", 48)
    data = report(run.path).data
    assert len(data["episodes"]) == 48 and max(row["step"] for row in data["episodes"]) == steps
    assert max(len(curve["x"]) for figure in data["figures"]["curves"] for curve in figure["data"]) == 400


def test_a_run_without_a_step_has_a_report_and_other_folders_have_none(report, tmp_path):
    run = make_run(tmp_path / "run", "train.steps=6")
    assert "0 of 6" in report(run.path).body
    with pytest.raises(UserError, match="neither a run's folder"):
        report(tmp_path)
    with pytest.raises(UserError, match=r"ends in \.html"):
        deepcontrol.write_report([run.path], run.config)
