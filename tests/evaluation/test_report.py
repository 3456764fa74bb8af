import json
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import deepcontrol
from deepcontrol.report import subjects
from deepcontrol.runs.folder import RunFolder
from deepcontrol_core.errors import UserError
from tests.evaluation.scripted import MARKUP, QUESTIONS, read_rows, write_rows

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("No chromium is on the PATH.")
    return program


@pytest.fixture
def run(smoke_run, tmp_path):
    """A copy that a test may change."""
    return RunFolder(
        shutil.copytree(smoke_run.path, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    )


def test_the_report_works_in_a_browser(browser, run, endpoint, index, tmp_path):
    questions = write_rows(tmp_path / "q.jsonl", [row | {"data_source": "<b>towns</b>"} for row in QUESTIONS])
    for name, kind in (("agent", "tree"), ("memory", "direct")):
        out = run.path / "evaluations" / name
        deepcontrol.evaluate(
            "m", [questions], [index, f"protocol.kind={kind}"], out=out, endpoint=endpoint.url
        )
    file = run.trajectories / "step-000001.jsonl"
    rows = read_rows(file)
    steered = next(row for row in rows if row["steps"] and row["steps"][0]["utility"] is not None)
    steered["question"], first = "A steered one", steered["turns"][0]
    first["guidance"] = {"kind": "stop", "ids": []}
    write_rows(file, rows)
    report = deepcontrol.write_report([run.path], tmp_path / "report.html")
    assert str(tmp_path) not in report.read_text(encoding="utf-8")

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser, args=QUIET).new_page()
        problems, requests = [], []
        page.on(
            "console", lambda message: message.type in ("error", "warning") and problems.append(message.text)
        )
        page.on("pageerror", lambda error: problems.append(error.message))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        expect(page.locator(".js-plotly-plot")).to_have_count(page.locator("figure").count(), timeout=60_000)
        expect(page.locator("#scores")).to_contain_text("-0.750")
        expect(page.locator("#scores .xtick").first).to_have_text("<b>towns</b>")

        count, episode = page.locator("#count"), page.locator("#episode")
        expect(count).to_have_text(f"{8 + 6 * 16} matching")
        page.select_option("[name=source]", "memory")
        expect(count).to_have_text("4 matching")
        page.select_option("[name=outcome]", "Correct")
        expect(count).to_have_text("1 matching")
        page.select_option("[name=source]", "agent")
        page.fill("[name=text]", "where was bram")
        expect(count).to_have_text("1 matching")
        expect(episode).to_contain_text(MARKUP)
        expect(page.locator("#tree li li")).to_contain_text("born in Ostrand")
        page.locator(".turn").first.hover()
        expect(page.locator("#tree .later")).to_have_count(1)  # the passage, which the next turn opened

        page.select_option("[name=source]", "")
        page.select_option("[name=outcome]", "")
        page.select_option("[name=guidance]", "stop")
        page.fill("[name=text]", "a steered one")
        expect(episode).to_contain_text(f"{first['end'] - first['start']} tokens overruled")
        expect(episode.locator(".meters").first).to_contain_text(f"{steered['steps'][0]['utility']:.2f}")

        assert page.evaluate("window.ran") is None
        assert (problems, requests) == ([], [report.as_uri()])


def test_a_long_run_is_sampled(run, tmp_path, monkeypatch):
    steps, last, episodes = 2000, run.read_metrics()[-1], (run.trajectories / "step-000001.jsonl").read_text()
    write_rows(run.metrics, [last | {"step": step} for step in range(1, steps + 1)])
    for step in range(10, steps + 1, 10):
        (run.trajectories / f"step-{step:06d}.jsonl").write_text(episodes)
    monkeypatch.setattr(subjects, "EPISODES", 48)
    text = deepcontrol.write_report([run.path], tmp_path / "report.html").read_text(encoding="utf-8")
    data = json.loads(text.partition('type="application/json">')[2].partition("</script>")[0])
    assert len(data["episodes"]) == 48 and max(row["step"] for row in data["episodes"]) == steps
    assert max(len(curve["x"]) for figure in data["figures"]["curves"] for curve in figure["data"]) == 400


def test_a_run_without_a_step_has_a_report_and_other_folders_have_none(run, tmp_path):
    shutil.rmtree(run.trajectories)
    run.metrics.unlink()
    assert "0 of 6" in deepcontrol.write_report([run.path], tmp_path / "r.html").read_text(encoding="utf-8")
    with pytest.raises(UserError, match="neither a run's folder"):
        deepcontrol.write_report([tmp_path], tmp_path / "r.html")
    with pytest.raises(UserError, match=r"ends in \.html"):
        deepcontrol.write_report([run.path], run.config)
