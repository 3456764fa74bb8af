"""Question files in the layouts that people have: FlashRAG, Search-R1, verl, HotpotQA, MuSiQue, SQuAD."""

from pathlib import Path

from deepcontrol_core import hub
from deepcontrol_core.answers import ANSWERS, golden_answers
from deepcontrol_core.bundles import contexts
from deepcontrol_core.errors import UserError
from deepcontrol_core.fields import Fields, reading_field
from deepcontrol_core.paragraph_layouts import PARAGRAPH_FIELDS, with_paragraphs
from deepcontrol_core.prompts import PROTOCOL_MARK, as_chat, said_by, split_prompt
from deepcontrol_core.records import Question
from deepcontrol_core.tables.cells import Row, as_id, as_text, as_texts, first_of, unflatten
from deepcontrol_core.tables.files import inner_name

ID = ("id", "_id", "question_id", "qid")
BARE_QUESTION = ("question", "query", "user_input", "extra_info.question")
QUESTION = (*BARE_QUESTION, "prompt", "messages")
COLUMNS = ("question", "answer", *QUESTION, *ANSWERS, *ID)


def read_questions(
    source: str | Path, question_field: str | None = None, answer_field: str | None = None
) -> list[Question]:
    """Returns every question of a file or a Hugging Face data set, in order.

    The fields are dotted paths, such as `reward_model.ground_truth`. By default they are found by name.
    """
    if hub.is_name(str(source)):
        name, paths = hub.fetch(str(source))
    else:
        name, paths = inner_name(Path(source)).stem, [Path(source).expanduser()]
    fields = Fields(source, {"question": question_field, "answer": answer_field})
    fields.used.update(ID, ["data_source", "generated"])
    questions: list[Question] = []
    templates: dict[str, str] = {}
    for place, row in fields.rows(paths, COLUMNS):
        data_source = as_text(place, row.get("data_source")) or name
        instructions, question = question_of(place, row, fields)
        if instructions and templates.setdefault(data_source, instructions) != instructions:
            with reading_field("question", fields.named.get("question", "prompt")):
                raise UserError(
                    f"{place}: the text before `Question:` differs from that of earlier rows, so it may hold "
                    "part of the question among its instructions. Add a `question` column."
                )
        if answers := golden_answers(place, row, fields):
            own_id = as_id(place, first_of(row, ID)) or str(len(questions))
            questions.append(
                Question(own_id, question, answers, data_source, _supporting_ids(place, row, fields))
            )
    fields.report()
    if not questions:
        raise UserError(f"{source} holds no questions. Give rows with `question` and `golden_answers`.")
    return questions


def question_of(place: str, row: Row, fields: Fields) -> tuple[str, str]:
    """Returns the instructions for another tool that stand before a row's question, and the question."""
    found = fields.find(place, row, "question", QUESTION)
    path = next((path for path, value in found.items() if value not in (None, "", [])), next(iter(found)))
    fields.used.add(path)
    with reading_field("question", path):
        chat = as_chat(found[path])
        instructions, question = "", said_by(place, chat, "user") if chat else as_text(place, found[path])
        if chat or path not in BARE_QUESTION:
            instructions, question = split_prompt(question)
            if "question" not in fields.named and (mark := PROTOCOL_MARK.search(question)):
                raise UserError(
                    f"{place}: cannot tell the question from the instructions about {mark[0]} in its prompt. "
                    "Add a `question` column."
                )
        if not question:
            raise UserError(f"{place}: the question is empty. Add it or remove the row.")
    return instructions, question


def _supporting_ids(place: str, row: Row, fields: Fields) -> tuple[str, ...]:
    if "supporting_ids" in row:
        fields.used.add("supporting_ids")
        value = unflatten(row["supporting_ids"])
        return tuple(
            as_id(place, item)
            for item in as_texts(place, value.split("|") if isinstance(value, str) else value)
        )
    ids = [found.id for found in contexts(place, with_paragraphs(row)) if found.supports and found.text]
    if ids:
        fields.used.update(PARAGRAPH_FIELDS)
    return tuple(dict.fromkeys(ids))
