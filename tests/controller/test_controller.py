import asyncio
from dataclasses import replace

import numpy as np
import pytest

from controller import rules
from controller.schedule import Schedule
from controller.service import UtilityController
from controller.utility import effectiveness, novelty, utility
from deepcontrol_core.control import Candidate, Situation
from deepcontrol_core.errors import ExtensionError
from deepcontrol_core.evidence import Passage
from deepcontrol_core.records import Guidance, SearchStep, Shown, Turn
from deepcontrol_core.settings import ControlSettings
from tests.support import QUESTION, make_retriever

PAPER = ControlSettings(
    rho=0.5,
    gain_floor=0.3,
    gain_ceiling=3.0,
    expand_above=0.6,
    max_targets=2,
    stop_below=0.2,
    stop_window=2,
    stop_gold_above=None,
    max_interventions=1,
    continue_above=0.3,
    continue_gold_below=-2,
    continue_window=2,
    continue_early=False,
)


def test_novelty_by_hand():
    earlier = np.array([[1, 0], [0, 1.0]])
    found = np.array([[1, 0], [0.6, 0.8], [-0.6, -0.8]])
    assert novelty(found, earlier, 1) == pytest.approx([0, 0.2, 1])
    assert novelty(found, earlier, 2) == pytest.approx([0.5, 0.3, 1])
    assert novelty(found, earlier, 5) == pytest.approx([0.5, 0.3, 1])
    assert novelty(found, earlier, 1, background=0.25) == pytest.approx([0, 0.8, 1])


def test_effectiveness_and_utility_by_hand():
    assert [effectiveness(gain, PAPER) for gain in (-1, 0.3, 1.65, 3, 9)] == pytest.approx([0, 0, 0.5, 1, 1])
    assert utility(0.8, 1.65, PAPER) == pytest.approx(0.65)
    assert utility(0.8, 1.65, replace(PAPER, rho=0.25)) == pytest.approx(0.575)


def extent(action, utilities, settings=PAPER, gold=-3.0, turns_left=4, interventions=0, gain=1.0):
    steps = [SearchStep("", [], [], [], gain=gain, gold_score=gold) for _ in utilities]
    guidance = rules.extent(Situation(action, steps, turns_left, interventions), utilities, settings)
    return guidance and guidance.kind


def test_stop():
    assert extent("search", [0.9, 0.1, 0.19]) == "stop"
    assert extent("search", [0.1, 0.2]) is None
    assert extent("search", [0.3, 0.1]) is None
    assert extent("search", [0.1]) is None
    assert extent("search", [0.3, 0.1], replace(PAPER, stop_window=1)) == "stop"
    assert extent("answer", [0.1, 0.1]) is None
    assert extent("search", [0.1, 0.1], turns_left=0) is None


def test_stop_can_wait_for_the_answer_to_be_within_reach():
    careful = replace(PAPER, stop_gold_above=-2)
    assert extent("search", [0.1, 0.1], careful, gold=-1.9) == "stop"
    assert extent("search", [0.1, 0.1], careful, gold=-2) is None
    assert extent("search", [0.1, 0.1], careful, gold=-0.7, gain=0.0) is None  # as for "A or B?"


def test_by_default_the_gold_score_alone_decides_the_extent():
    default = ControlSettings()
    assert [extent("search", [1.0], default, gold=gold) for gold in (-0.9, -1.1)] == ["stop", None]
    assert [extent("answer", [0.0], default, gold=gold) for gold in (-2.1, -1.9)] == ["continue", None]


def test_continue():
    assert extent("answer", [0.1, 0.3, 0.9], gold=-2) == "continue"
    assert extent("answer", [0.29, 0.9]) is None
    assert extent("answer", [0.9, 0.9], gold=-1.9) is None
    assert extent("answer", [0.9, 0.9], turns_left=2) is None
    assert extent("search", [0.9, 0.9]) is None


def test_one_step_is_enough_to_continue_only_when_there_was_only_one():
    early = replace(PAPER, continue_early=True)
    assert extent("answer", [0.9]) is None
    assert extent("answer", [0.9], early) == "continue"
    assert extent("answer", [0.1, 0.9], early) is None
    assert extent("answer", [], early) is None


def test_one_intervention_an_episode_and_none_when_off():
    for action, utilities in (("search", [0.1, 0.1]), ("answer", [0.9, 0.9])):
        assert extent(action, utilities, interventions=1) is None
        assert extent(action, utilities, replace(PAPER, extent=False)) is None


def test_expand_guidance_descends_level_by_level():
    def candidate(name, path, gain):
        return Candidate(Passage(name, name, "", "", 0.0, path), novelty=1.0, gain=gain)

    best, good = candidate("p", ("A", "A1"), 5.0), candidate("q", ("B",), 1.0)
    weak, third = candidate("r", ("C",), 0.8), candidate("s", ("D",), 0.9)
    everything, roots = [weak, third, good, best], {"C": 1, "B": 2, "A": 3, "D": 4}
    assert rules.resolution(everything, roots, set(), PAPER) == Guidance("expand", (3, 2))
    assert rules.resolution(everything, roots | {"A1": 6}, {"q"}, PAPER) == Guidance("expand", (6,))
    assert rules.resolution(everything, roots | {"A1": 6}, {"p", "q"}, PAPER) is None
    assert rules.resolution([weak], roots, set(), PAPER) is None  # utility 0.593


def test_a_target_must_bring_the_answer_within_reach_or_lead_to_it():
    def candidate(name, gain, is_bridge=False, base=-8.0):
        return Candidate(Passage(name, name, "", "", 0.0, (name,)), 1.0, gain, base + gain, is_bridge)

    def aimed_at(*candidates):
        return [target.passage.id for target in rules.targets(candidates, ControlSettings())]

    noise, bridge, answer = candidate("noise", 4.0), candidate("bridge", -1.0, True), candidate("answer", 7.0)
    assert aimed_at(noise, bridge, answer) == ["answer"]
    assert aimed_at(noise, bridge) == ["bridge"]
    assert aimed_at(noise) == aimed_at(candidate("late", 0.0, True, base=-0.1)) == []


@pytest.mark.parametrize(("answer", "bridges"), [("Amber", ["0"]), ("Tolvik", []), ("spores", [])])
def test_a_bridge_names_the_source_that_holds_the_answer(tmp_path, answer, bridges):
    async def scenario():
        retriever = make_retriever(tmp_path)
        found = [passage for hit in await retriever.search("Ada Quill", 2) for passage in hit.passages]
        return await UtilityController(ControlSettings(), retriever).assess(found, [], set(), [answer])

    candidates = asyncio.run(scenario()).candidates
    assert len(candidates) == 2
    assert [c.passage.corpus_id for c in candidates if c.is_bridge] == bridges


def test_a_repeated_search_has_no_novelty_and_an_unrelated_one_has_much(tmp_path):
    async def scenario():
        retriever = make_retriever(tmp_path)
        controller = UtilityController(replace(PAPER, max_candidates=1), retriever)
        ada, comets = [(await retriever.search(query, 1))[0].passages for query in ("Ada", "comets")]
        seen = [passage.id for passage in ada]
        cases = (ada, []), (ada, seen), (comets, seen), ([], seen)
        return [await controller.assess(found, earlier, set(), ["x"]) for found, earlier in cases]

    first, repeat, unrelated, empty = asyncio.run(scenario())
    assert (first.novelty, len(first.candidates)) == (1, 1)
    assert repeat.novelty == pytest.approx(0, abs=1e-3) and not repeat.candidates
    assert unrelated.novelty > 0.9
    assert empty.novelty == 0


def review(action, texts, turns_left=4, interventions=0, **options):
    turns = [Turn(0, 1, "", "search", shown=[Shown("0", "Ada Quill", text)]) for text in texts]
    steps = [SearchStep("", [index], [], [], gold_score=-3.0) for index in range(len(texts))]
    situation = Situation(
        action, steps, turns_left, interventions, QUESTION, [*turns, Turn(0, 1, "", action)]
    )
    verdict = asyncio.run(UtilityController(ControlSettings(**options), None).review(situation))
    return verdict.utility, verdict.guidance and verdict.guidance.kind


def test_a_users_signal_and_rule_steer_within_the_limits():
    own = {"signal": "examples.control:shows_answer", "rules": ("examples.control:until_shown",)}
    miss, hit = "She was a baker.", "She was born in Tolvik."
    assert review("search", [miss, hit], **own) == ([0, 1], "stop")
    assert review("answer", [miss, hit], **own) == ([0, 1], None)
    assert review("answer", [miss], **own) == ([0], "continue")
    assert review("search", [miss], **own) == ([0], None)
    assert review("search", [hit], turns_left=0, **own) == ([1], None)
    assert review("search", [hit], interventions=2, **own) == ([1], None)


def test_built_in_rules_read_a_users_signal_and_the_first_guidance_wins():
    options = {"signal": "examples.control:shows_answer", "continue_above": 0.5}
    assert [review("answer", [text], **options)[1] for text in ("Tolvik", "Amber")] == ["continue", None]
    rules = "continue", "tests.extensions:raises"
    assert review("answer", ["Tolvik"], rules=rules, **options)[1] == "continue"
    with pytest.raises(ExtensionError, match=r"control\.rules: tests\.extensions:raises raised KeyError"):
        review("answer", ["Amber"], rules=rules, **options)


def test_schedule_by_hand():
    steps = Schedule(PAPER, horizon=10, seed=0)
    assert [steps.probability(step) for step in range(1, 13)] == [0.9] * 4 + [0.5] * 2 + [0.2] * 2 + [0] * 4
    assert Schedule(PAPER, horizon=3, seed=0).probability(3) == 0
    ramp = Schedule(replace(PAPER, schedule=(1, 0), ramp=True), horizon=5, seed=0)
    assert [ramp.probability(step) for step in range(1, 7)] == [1, 0.75, 0.5, 0.25, 0, 0]


def test_modes_follow_the_probability_and_repeat_anywhere():
    def modes(step):
        return [Schedule(PAPER, 5, seed=7).mode(step, question) for question in range(2000)]

    assert modes(3) == modes(3)
    assert modes(3).count("controlled") == pytest.approx(1000, abs=70)
    assert modes(5).count("controlled") == 0
    assert modes(5).count("monitored") == pytest.approx(100, abs=35)
