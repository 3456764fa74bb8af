import pytest

import deepcontrol
from deepcontrol.evaluation.outcomes import outcome
from tests.evaluation.scripted import OPEN, QUESTIONS, playing, read_rows, write_rows

ADA, COMETS = "<search>Ada</search>", "<search>comets</search>"
RIGHT, WRONG = "<answer>Tolvik</answer>", "<answer>Paris</answer>"


@pytest.fixture
def analyse(endpoint, index, tmp_path):
    def run(turns, **question):
        endpoint.write = playing(*turns)
        file = write_rows(tmp_path / "one.jsonl", [QUESTIONS[0] | question, QUESTIONS[1] | question])
        return deepcontrol.evaluate(
            "m", [file], [index, "protocol.kind=tree"], out=tmp_path / "e", endpoint=endpoint.url
        )

    return run


def first_outcome(evaluation):
    return read_rows(evaluation.predictions)[0]["outcome"]


@pytest.mark.parametrize("supporting", [[], ["0"], ["an id of another corpus"]])
@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([ADA, OPEN, RIGHT], "correct"),
        ([ADA, OPEN, COMETS, RIGHT], "correct_searched_on"),
        ([ADA, "Hmm."], "malformed"),
        ([ADA, OPEN, COMETS, WRONG], "searched_on"),
        ([ADA, OPEN, WRONG], "misread"),
        (["Hmm.", ADA, OPEN, WRONG], "misread"),
        ([WRONG], "too_few_searches"),
        ([COMETS, OPEN, WRONG], "not_retrieved"),
        ([ADA, WRONG], "not_expanded"),
    ],
)
def test_each_rule(analyse, turns, expected, supporting):
    assert first_outcome(analyse(turns, supporting_ids=supporting)) == expected


def test_one_search_is_too_few_for_two_hops(analyse):
    evaluation = analyse([ADA, OPEN, WRONG], golden_answers=["Amber"], supporting_ids=["0", "5"])
    assert first_outcome(evaluation) == "too_few_searches"
    assert evaluation.results["depth"] == {"2 passages": {"count": 2, "searches": 1, "em": 0}}


def test_no_cause_is_guessed(analyse):
    assert first_outcome(analyse([ADA, OPEN, WRONG], golden_answers=["yes"])) == "undetermined"


def test_a_training_episode_does_not_say_what_stayed_closed(analyse):
    row = next(row for row in read_rows(analyse([ADA, WRONG]).trajectories) if row["id"] == "Ada")
    del row["answer_seen"], row["answer_retrieved"]
    assert outcome(row, "tree", set()) == "undetermined"


@pytest.mark.parametrize("kind", ["tree", "flat", "rag"])
def test_a_paraphrase_is_not_blamed_on_the_retriever(endpoint, index, tmp_path, kind):
    endpoint.write = playing(WRONG) if kind == "rag" else playing(COMETS, WRONG)
    rows = [
        {"question": "What are comets?", "golden_answers": [answer]}
        for answer in ("lumps of frozen water", "Quillon")
    ]
    file, overrides = write_rows(tmp_path / "q.jsonl", rows), [index, f"protocol.kind={kind}"]
    evaluation = deepcontrol.evaluate("m", [file], overrides, out=tmp_path / "e", endpoint=endpoint.url)
    assert [row["outcome"] for row in read_rows(evaluation.predictions)] == ["not_in_corpus", "not_retrieved"]
    training_row = {k: v for k, v in read_rows(evaluation.trajectories)[0].items() if "answer_" not in k}
    assert outcome(training_row, kind, set()) == "undetermined"
