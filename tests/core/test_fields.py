"""Which field becomes the question, the gold answer and the prediction, and what a cell is taken to mean."""

import csv
import json

import pytest
from typer.testing import CliRunner

from deepcontrol.commands.data import app
from deepcontrol_core.bundles import Context
from deepcontrol_core.errors import UserError
from deepcontrol_core.questions import read_questions

ASKED, GOLD = "Who wrote the notes?", ("Ada King", "Lovelace")
USER, ASSISTANT = {"role": "user", "content": ASKED}, {"role": "assistant", "content": GOLD[0]}
NOTES = "Ada King wrote the notes."


@pytest.fixture(params=["jsonl", "csv"])
def save(request, tmp_path):
    """Saves rows as JSON Lines, and as a CSV whose cells hold structures as Python prints them."""

    def save(*rows):
        with (path := tmp_path / f"rows.{request.param}").open("w") as file:
            if request.param == "csv":
                csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
            else:
                file.writelines(json.dumps(row) + "\n" for row in rows)
        return path

    return save


def pairs(path, *fields):
    return [(question.question, question.golden_answers) for question in read_questions(path, *fields)]


def run(*arguments):
    return json.loads(
        CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False).stdout
    )


@pytest.mark.parametrize("name", ["ground_truth", "reference", "expected_answer", "golden_answers"])
@pytest.mark.parametrize("gold", [GOLD[0], ""])
def test_two_answer_fields_that_differ_are_both_named(save, name, gold):
    path = save({"question": ASKED, "answer": "Babbage", name: gold})
    with pytest.raises(
        UserError, match=rf"(?=.*'answer')(?=.*'{name}').*--answer-field {name} .*data.answer_field="
    ):
        read_questions(path)
    assert pairs(path, None, "answer") == [(ASKED, ("Babbage",))]


def test_two_answer_fields_that_agree_are_read(save):
    assert pairs(save({"question": ASKED, "answer": GOLD[1], "answers": GOLD})) == [(ASKED, GOLD)]


@pytest.mark.parametrize(
    "cell",
    [
        "Ada King<|answer_split|>Lovelace",
        ["Ada King<|answer_split|>Lovelace"],
        "{'text': array(['Ada King',\n 'Lovelace'], dtype=object), 'start': array([0, 9], dtype=int32)}",
        "{'aliases': ['Lovelace'], 'value': 'Ada King'}",
        "[{'text': 'Ada King', 'answer_start': -1}, {'text': 'Lovelace', 'answer_start': None}]",
        "('Ada King', 'Lovelace')",
        ["['Ada King', 'Lovelace']"],
        [*GOLD, "No Answer Present."],
    ],
)
@pytest.mark.parametrize("name", ["answer", "answers"])
def test_a_structure_in_a_cell_is_understood(save, cell, name):
    assert pairs(save({"question": ASKED, name: cell})) == [(ASKED, GOLD)]


@pytest.mark.parametrize(
    "cell",
    [
        "{'name': 'Ada King'}",
        "['Ada King', 'Love",
        "[Ada King, Lovelace]",
        "Ada King<|or|>Lovelace",
        ["<answer>Ada King</answer>"],
        "Three and four make seven.\n#### 7",
        "N/A",
        "nan",
    ],
)
def test_any_other_structure_or_marker_is_refused_with_its_field(save, cell):
    with pytest.raises(UserError, match=r"rows\.\w+, line \d: .*from 'answer'.*--answer-field"):
        read_questions(save({"question": ASKED, "answer": cell}))


@pytest.mark.parametrize(
    "cell", ["None", "[sic] it", "{}x", "<|endoftext|>", ["NaN"], ["[0, 1]"], ["{a, b}"]]
)
def test_a_technical_answer_is_kept_as_it_is(save, cell):
    expected = tuple(cell) if isinstance(cell, list) else (cell,)
    assert pairs(save({"question": ASKED, "answer": cell})) == [(ASKED, expected)]


def test_a_boolean_is_also_yes_or_no(save):
    assert pairs(save({"question": ASKED, "answer": {"value": False}})) == [(ASKED, ("False", "no"))]


def test_the_letter_of_a_choice_is_no_answer(save):
    with pytest.raises(UserError, match="'B' in 'answer' seems to point to one of the 'choices'"):
        read_questions(save({"question": ASKED, "choices": ["Babbage", GOLD[0]], "answer": "B"}))


@pytest.mark.parametrize(
    "cell", [["No Answer Present."], "CANNOTANSWER", [], {"text": [], "answer_start": []}]
)
def test_a_question_without_an_answer_is_left_out_and_counted(save, cell, caplog):
    path = save({"query": "Who else?", "answers": cell}, {"query": ASKED, "answers": GOLD})
    assert pairs(path) == [(ASKED, GOLD)]
    assert "left out 1 questions" in caplog.text


def test_a_flag_marks_a_question_as_unanswerable_in_a_csv_too(save):
    rows = (
        {"question": ASKED, "answer": answer, "answerable": answer != "Babbage"}
        for answer in ("Babbage", *GOLD)
    )
    assert [answers for _, answers in pairs(save(*rows))] == [GOLD[:1], GOLD[1:]]


@pytest.mark.parametrize("in_chat", [False, True])
def test_clues_before_the_question_are_kept(save, in_chat):
    whole = f"A countess translated a paper. Question: {ASKED}"
    prompt = [{"role": "user", "content": whole}] if in_chat else whole
    assert pairs(save({"Prompt": prompt, "Answer": GOLD[0]})) == [(whole, GOLD[:1])]


def test_clues_among_instructions_are_not_dropped_with_them(save):
    prompts = (
        f"Reply in <answer> tags. {clue} Question: Who?" for clue in ("She was a countess.", "He built it.")
    )
    with pytest.raises(UserError, match="may hold part of the question"):
        read_questions(save(*({"prompt": prompt, "answer": "x"} for prompt in prompts)))


def test_a_chat_of_several_turns_needs_its_fields_named(save):
    path = save(
        {"messages": [{"role": "user", "content": "Hello."}, ASSISTANT | {"content": "Hi."}, USER, ASSISTANT]}
    )
    with pytest.raises(UserError, match=r"2 user messages.*--question-field"):
        read_questions(path)
    assert pairs(path, "messages.-2.content", "messages.3.content") == [(ASKED, GOLD[:1])]


@pytest.mark.parametrize(
    "row",
    [
        {"user_input": ASKED, "reference": GOLD[0], "response": "Babbage"},
        {"messages": [{"role": "system", "content": "Be brief."}, USER, ASSISTANT]},
        {"messages": [USER | {"content": [{"type": "text", "text": ASKED}]}], "answer": GOLD[0]},
        {"prompt": [USER], "reward_spec": {"method": "rule", "ground_truth": {"target": GOLD[:1]}}},
        {"prompt": f"Question: {ASKED}\nAnswer:", "answer": GOLD[0]},
    ],
)
def test_ordinary_layouts_need_no_option(save, row):
    assert pairs(save(row)) == [(ASKED, GOLD[:1])]


FACTS = {"title": ["Notes"], "sent_id": [0]}
PARAGRAPH = {"title": "Notes", "is_supporting": True}


@pytest.mark.parametrize(
    "evidence",
    [
        {
            "metadata": {
                "supporting_facts": FACTS,
                "context": {"title": ["Notes", "B"], "sentences": [[NOTES], ["No."]]},
            }
        },
        {"metadata": {"supporting_facts": FACTS, "context": {"title": ["Notes"], "content": [[NOTES]]}}},
        {
            "metadata": {
                "question_decomposition": [{"support_paragraph": {"title": "Notes", "paragraph_text": NOTES}}]
            }
        },
        {"paragraphs": [PARAGRAPH | {"text": NOTES}, {"title": "B", "text": "No.", "is_supporting": False}]},
    ],
)
def test_supporting_paragraphs_are_found_under_metadata_and_as_text(tmp_path, evidence, caplog):
    (path := tmp_path / "q.jsonl").write_text(json.dumps({"question": ASKED, "answer": GOLD} | evidence))
    assert read_questions(path)[0].supporting_ids == (Context("Notes", NOTES, True).id,)
    assert not caplog.text


def test_unused_fields_are_named_once(save, caplog):
    row = {"id": "a", "question": ASKED, "answer": GOLD[0], "level": "easy", "hint": "A countess."}
    read_questions(save(row, row))
    assert [message.partition(": ")[2] for message in caplog.messages] == ["unused fields: 'level', 'hint'."]


@pytest.mark.parametrize(
    ("row", "question_field", "answer_field"),
    [
        ({"Frage": ASKED, "Richtige Antwort": GOLD}, "Frage", "Richtige Antwort"),
        (
            {"task": {"Text": ASKED, "labels": [{"name": name} for name in GOLD]}},
            "task.text",
            "task.labels.name",
        ),
        ({"task.text": ASKED, "task.gold": {"all": GOLD}}, "task.text", "task.gold.all"),
    ],
)
def test_any_layout_is_read_by_dotted_paths_and_its_refusal_shows_how(
    save, row, question_field, answer_field
):
    path = save(row)
    with pytest.raises(UserError, match=r"--question-field PATH.*data\.question_field=PATH"):
        read_questions(path)
    [found] = run("questions", path, "--question-field", question_field, "--answer-field", answer_field)
    assert (found["question"], *found["golden_answers"]) == (ASKED, *GOLD)


def test_a_mistyped_path_is_refused_with_the_paths_that_exist(save):
    with pytest.raises(UserError, match=r"no 'task.gild' among its fields \(question, answer, task.gold\)"):
        read_questions(save({"question": ASKED, "answer": "x", "task": {"gold": "y"}}), None, "task.gild")


def test_a_nested_prediction_is_scored(save):
    path = save({"golden_answers": GOLD, "output": {"pred": GOLD[1], "steps": 2}})
    assert run("score", path) == {"em": 1, "f1": 1, "count": 1}


def test_a_field_named_as_the_prediction_is_not_also_the_gold_answer(save):
    path = save({"answer": "King", "ground_truth": GOLD[0]})
    with pytest.raises(UserError, match="--prediction-field PATH"):
        run("score", path)
    assert run("score", path, "--prediction-field", "answer") == pytest.approx(
        {"em": 0, "f1": 2 / 3, "count": 1}
    )


def test_two_predictions_that_differ_are_both_named(save):
    with pytest.raises(UserError, match="both 'prediction' and 'pred'"):
        run("score", save({"prediction": "King", "pred": "Babbage", "answer": "King"}))


def test_score_adds_the_strict_scores_on_request(save):
    path = save({"pred": "Ada Mary", "task": {"ask": "Who wrote it, Ada or Mary?", "gold": "Ada"}})
    scores = run("score", path, "--strict", "--answer-field", "task.gold", "--question-field", "task.ask")
    assert scores == pytest.approx({"em": 0, "f1": 2 / 3, "strict_em": 0, "strict_f1": 0, "count": 1})
