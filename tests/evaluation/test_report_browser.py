import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import deepcontrol
from deepcontrol_core.records import Turn
from tests.evaluation.recorded import episode, log_step, make_run, steered, validate
from tests.evaluation.scripted import MARKUP, QUESTIONS, write_rows

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("No chromium is on the PATH.")
    return program


@pytest.fixture
def page(browser, endpoint, index, tmp_path):
    """Opens the report of a run with two evaluations, and fails if it logs an error or loads anything."""
    run = make_run(tmp_path / "run")
    tool = Turn(
        10, 12, '<tool_call>{"name": "atlas"}</tool_call>', "tool", "atlas", reply="A quarry of marble"
    )
    log_step(run, 1, [steered("A steered one"), episode("Which marble is from the old quarry?")])
    log_step(run, 2, [episode("Using a tool", turns=[tool, Turn(20, 21, "yew", "answer", "yew")])])
    validate(run, "base", 5, count=60)
    validate(run, "step-000002", 40, count=60)
    questions = write_rows(tmp_path / "q.jsonl", [row | {"data_source": "<b>towns</b>"} for row in QUESTIONS])
    for name, kind in (("agent", "tree"), ("memory", "direct")):
        out, overrides = run.path / "evaluations" / name, [index, f"protocol.kind={kind}"]
        deepcontrol.evaluate("m", [questions], overrides, out=out, endpoint=endpoint.url)
    report = deepcontrol.write_report([run.path], tmp_path / "report.html")
    assert str(tmp_path) not in report.read_text(encoding="utf-8")

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser, args=QUIET).new_page()
        problems, requests = [], set()
        page.on(
            "console", lambda message: message.type in ("error", "warning") and problems.append(message.text)
        )
        page.on("pageerror", lambda error: problems.append(error.message))
        page.on("request", lambda request: requests.add(request.url.partition("#")[0]))
        page.goto(report.as_uri())
        expect(page.locator(".js-plotly-plot")).to_have_count(page.locator("figure").count(), timeout=60_000)
        yield page
        assert page.evaluate("window.ran") is None
        assert (problems, requests) == ([], {report.as_uri()})


def test_episodes_are_found_labelled_and_linked(page):
    expect(page.locator("#scores")).to_contain_text("-0.750")
    expect(page.locator("#scores .xtick").first).to_have_text("<b>towns</b>")
    count, shown, options = page.locator("#count"), page.locator("#episode"), page.locator("[role=option]")
    expect(count).to_have_text(f"{8 + 120 + 3} matching")

    page.fill("[name=text]", "quarry  MARBLE")
    expect(options).to_contain_text(["Which marble", "Using a tool"])
    options.last.click()
    expect(shown.locator(".tag").first).to_have_text("tool: atlas")

    page.fill("[name=text]", "steered")
    expect(shown).to_contain_text("11 tokens overruled, and dropped before training")
    expect(shown.locator(".meters")).to_contain_text("utility0.75")
    second = shown.locator(".turn").nth(1)
    expect(second.locator("div").first).to_have_text("Turn 2answerignored “expand 1” from turn 1")
    expect(second.locator(".context + .notes")).to_contain_text("guidance for turn 3: continue")

    page.fill("[name=text]", "")
    page.select_option("[name=source]", "agent")
    page.select_option("[name=outcome]", "Correct")
    options.nth(1).click()
    page.click("nav >> text=Settings")
    page.reload()
    expect(count).to_have_text("4 matching")
    expect(page.locator("[name=source]")).to_have_value("agent")
    expect(shown.locator("h3")).to_have_text("Where was Bram born?")
    expect(shown).to_contain_text(MARKUP)
    expect(page.locator("#tree li li")).to_contain_text("born in Ostrand")
    page.locator(".turn").first.hover()
    expect(page.locator("#tree .later")).to_have_count(1)  # the passage, which the next turn opened

    link = shown.get_by_text("Link to this episode").evaluate("link => link.href")
    page.select_option("[name=source]", "memory")
    page.goto(link)
    expect(page.locator("[aria-selected=true]")).to_have_text("Where was Bram born?agent")
    page.goto(f"{link}0")
    expect(shown).to_have_text("The linked episode is not in this page.")


def test_the_page_works_by_keyboard_in_the_dark_and_on_a_phone(page):
    page.locator("select").last.focus()
    for key in ("Tab", "End", "ArrowUp", "Tab"):
        page.keyboard.press(key)
    expect(page.locator("#episode")).to_be_focused()
    expect(page.locator("#episode h3")).to_have_text("A steered one")

    def brightness(selector, style):
        colour = page.locator(selector).first.evaluate(f"element => getComputedStyle(element).{style}")
        return sum(map(int, colour.removeprefix("rgb(").removesuffix(")").split(","))) / 3

    assert brightness("figure", "backgroundColor") > 200 > 120 > brightness(".xtick text", "fill")
    page.emulate_media(color_scheme="dark")
    assert brightness("figure", "backgroundColor") < 50 < 150 < brightness(".xtick text", "fill")

    page.set_viewport_size({"width": 390, "height": 800})
    page.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
    too_wide = (
        "[...document.querySelectorAll('html, .scroll, td')].filter(e => e.scrollWidth > e.clientWidth)"
    )
    page.wait_for_function(f"() => {too_wide}.length === 0")
    expect(page.locator("#comparisons td", has_text="-0.750").first).to_be_visible()
