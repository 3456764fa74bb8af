"""`make-questions`, the teacher and `fit`, with scripted writers behind a real endpoint."""

import asyncio
import json
import random
import re
import shutil
from itertools import product

import pytest

import deepcontrol
from deepcontrol.runs.folder import RunFolder
from deepcontrol.synthesis.checks import Duplicates, fault_of
from deepcontrol.synthesis.grounding import grounded_answer
from deepcontrol.synthesis.spans import spans
from deepcontrol.training import teaching
from deepcontrol.training.inputs import prepare_inputs
from deepcontrol_core.citations import NO_ANSWER
from deepcontrol_core.config import load_settings
from deepcontrol_core.errors import TrainingError, UserError
from deepcontrol_core.evidence import Passage
from deepcontrol_core.questions import read_questions
from retrieval_service.client import open_local
from tests.evaluation.scripted import read_rows, reader, write_rows

NAMES = [
    (a + b).title()
    for a, b in product(
        ("bel", "cor", "dun", "fal", "gor", "hol", "kar", "lum"), ("ak", "ix", "om", "ur", "eth", "yn")
    )
]
PEOPLE = [f"{name}a" for name in NAMES]
TOWNS = [f"{name}ton" for name in NAMES]
LENZ = "After the storm of 1931, the old ferry was rebuilt by Ida Brandt with northern timber."


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    for year, (person, town) in enumerate(zip(PEOPLE, TOWNS, strict=True), 1801):
        (folder / f"{person}.md").write_text(
            f"# {person}\n\nThe famous painter {person} was born in {year}.\n"
        )
        (folder / f"{town}.md").write_text(f"# {town}\n\nThe first mayor of {town} was {person}.\n")
    return folder


def writer(messages):
    """Asks and reads about the people's years of birth, and knows nothing without a text."""
    said = messages[-1]
    fields = dict(re.findall(r"^(\w+): (.*)$", said, re.MULTILINE))
    if "Name" in fields:
        return f"the first mayor of {fields['Topic']}"
    if "Answer" in fields:
        return f"When was {fields['Topic']} born?" if fields["Answer"].isdigit() else "Who is he?"
    return match[1] if (match := re.search(r"was (?:born in )?(\w+)\.\n", said)) else "I do not know."


def make(documents, endpoint, out, count=40):
    return deepcontrol.make_questions(documents, count, out, model="writer", endpoint=endpoint.url)


@pytest.mark.parametrize(
    ("question", "fault"),
    [
        ("Who rebuilt the Lenz ferry?", None),
        ("Ida Brandt rebuilt it.", "not one short question"),
        ("Was the Lenz ferry rebuilt?", "yes or no"),
        ("Who used northern timber?", "stand alone"),
        ("Who rebuilt the ferry, according to the text?", "stand alone"),
        ("Who rebuilt the ferry in Ghent?", "names something"),
        ("After the storm of 1931, the old ferry was rebuilt by whom?", "copies"),
    ],
)
def test_a_questions_text_shows_its_faults(question, fault):
    found = fault_of(question, Passage("p0", "0", "Lenz ferry", LENZ, 0, ()))
    assert fault in found if fault else found is None


@pytest.mark.parametrize(
    ("question", "reply", "answer"),
    [
        ("Who rebuilt the old ferry?", "The old ferry was rebuilt by Ida Brandt.", "Ida Brandt"),
        ("Which Brandt rebuilt it?", "Ida Brandt", "Ida Brandt"),
        ("When was the storm?", "In 1931.", "1931"),
        ("What did Ida Brandt rebuild?", "Ida Brandt", None),
        ("Who rebuilt the ferry?", "Carl Voss", None),
    ],
)
def test_an_answer_is_what_the_reply_adds_to_the_question_from_the_text(question, reply, answer):
    assert grounded_answer(reply, question, LENZ) == answer


def test_a_rewording_is_a_duplicate_and_another_subject_is_not():
    known = Duplicates([("Who rebuilt the Lenz ferry?", "Ida Brandt")])
    assert not known.is_new("By whom was the old Lenz ferry rebuilt?", "Ida Brandt")
    assert known.is_new("Who rebuilt the Arlo tunnel?", "Ida Brandt")


@pytest.mark.parametrize(
    ("sentence", "answer"),
    [
        ("Later on it was bought by the Bank of Ghent for them.", "Bank of Ghent"),
        ("It has not been there since 3 March 1964 at all.", "3 March 1964"),
        ("Call os.path.join() when you need to do so.", "os.path.join()"),
        ("Pass --no-cache if you do not want it.", "--no-cache"),
        ("They did not do so because it had rained.", "because it had rained"),
        ("Before that they are soaked in salted milk.", "salted milk"),
    ],
)
def test_answers_are_found_in_a_sentence(sentence, answer):
    assert [span.answer for span in spans(sentence, "Title", random.Random(0))] == [answer]


def test_questions_of_each_kind_are_written_split_by_evidence_and_resumed(documents, endpoint, tmp_path):
    endpoint.write = writer
    folder = make(documents, endpoint, tmp_path, 20)
    before = read_rows(folder.train)
    folder = make(documents, endpoint, tmp_path)
    train, dev = read_questions(folder.train), read_questions(folder.dev)
    assert len(train + dev) == 40 and read_rows(folder.train)[: len(before)] == before
    assert before[0]["generated"]["written_by"] == "writer"
    assert {i for q in train for i in q.supporting_ids}.isdisjoint(i for q in dev for i in q.supporting_ids)
    hops = next(q for q in train if q.data_source == "generated-multi-hop")
    town = re.fullmatch(r"When was the first mayor of (\w+) born\?", hops.question)[1]
    assert hops.golden_answers == (str(1801 + TOWNS.index(town)),) and len(hops.supporting_ids) == 2
    assert folder.summary()["faults"].keys() >= {"is not one short question"}
    asked = len(endpoint.requests)
    make(documents, endpoint, tmp_path)
    assert len(endpoint.requests) == asked
    folder.train.write_text("{}\n")
    with pytest.raises(UserError, match="has been edited"):
        make(documents, endpoint, tmp_path)
    with pytest.raises(UserError, match="from another model"):
        deepcontrol.make_questions(documents, 40, tmp_path, model="other", endpoint=endpoint.url)


def test_a_question_is_unanswerable_only_if_no_passage_joins_its_parts(documents, endpoint, tmp_path):
    from deepcontrol.synthesis.author import Author, Draft
    from deepcontrol.synthesis.sources import Sources

    endpoint.write = writer
    index = make(documents, endpoint, tmp_path, 1).index
    source = next(each for each in Sources(index) if each.passage.title == PEOPLE[0])
    author, draft = Author(None, open_local(index)), Draft(f"When was the painter {PEOPLE[0]} born?", "1801")
    assert asyncio.run(author.unanswerable(draft, source, [f"Who is {PEOPLE[1]}?"])) is None
    made = asyncio.run(author.unanswerable(draft, source, [f"Where is {TOWNS[1]}?"]))
    assert (made.question, made.answer) == (f"When was the painter {TOWNS[1]} born?", NO_ANSWER)


def test_what_the_writer_knows_without_searching_is_left_out(documents, endpoint, tmp_path):
    def knowing(messages):
        person = re.match(r"Question: When was (\w+) born", messages[-1])
        return str(1801 + PEOPLE.index(person[1])) if person else writer(messages)

    endpoint.write = knowing
    with pytest.raises(UserError, match=r"(?s)too few good questions.*Kept 0 of.*answered without searching"):
        make(documents, endpoint, tmp_path)


def test_a_small_corpus_is_refused_before_any_model_is_asked(documents, endpoint, tmp_path):
    with pytest.raises(UserError, match="too small for 500 questions: its 96 passages"):
        make(documents, endpoint, tmp_path, 500)
    assert not endpoint.requests


def test_documents_that_are_added_after_a_refusal_are_read(documents, endpoint, tmp_path):
    endpoint.write, own = writer, tmp_path / "documents"
    own.mkdir()
    (own / "first.md").write_text("Too short.")
    with pytest.raises(UserError, match="too small"):
        make(own, endpoint, tmp_path / "out", 5)
    shutil.copytree(documents, own / "more")
    assert len(make(own, endpoint, tmp_path / "out", 5).kept) == 5
    (own / "first.md").write_text("Changed.")
    with pytest.raises(UserError, match="from another corpus"):
        make(own, endpoint, tmp_path / "out", 6)


def test_a_failing_endpoint_ends_the_run_and_keeps_finished_work(documents, endpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("DEEPCONTROL_ENDPOINT_KEY", key := "sk-hunter2hunter2")
    endpoint.write = lambda m: writer(m) if len(endpoint.requests) < 60 else (429, {"error": key})
    with pytest.raises(TrainingError, match=r"\[hidden].*goes on"):
        make(documents, endpoint, tmp_path)
    assert (kept := read_rows(tmp_path / "train.jsonl"))
    endpoint.write = writer
    assert read_rows(make(documents, endpoint, tmp_path).train)[: len(kept)] == kept
    assert not [file for file in tmp_path.glob("*.json*") if "hunter2" in file.read_text()]


def test_a_local_model_that_writes_nonsense_is_told_with_the_counts(documents, tiny_model, tmp_path):
    with pytest.raises(UserError, match=r"(?s)Kept 0 of \d+.*is not one short question"):
        deepcontrol.make_questions(documents, 5, tmp_path, model=tiny_model)


def test_a_teachers_right_episodes_are_repeated_in_the_students_tokens(
    endpoint, index, questions, tiny_model, tmp_path
):
    def write(messages):
        if "Cora" in messages[0]:
            return "<answer>Velmar</answer>"  # from memory
        if "Dov" in messages[0]:
            return reader(messages).replace("Quillon", "Oslo")
        return reader(messages).replace("</answer>", " [1]</answer>")

    endpoint.write = write
    teacher = ["warm_start.teacher=t", f"warm_start.teacher_endpoint={endpoint.url}", "warm_start.episodes=4"]
    data = [f"data.train={questions}", "data.hold_out=0", index, "protocol.top_k=1", "protocol.cite=true"]
    inputs, run = (
        prepare_inputs(load_settings(None, [f"model={tiny_model}", *data, *teacher]), tmp_path),
        RunFolder(tmp_path),
    )
    asyncio.run(teaching.run_teacher(inputs, run))
    asked = len(endpoint.requests)
    asyncio.run(teaching.run_teacher(inputs, run))
    episodes = asyncio.run(teaching.replayed(inputs, run, open_local(tmp_path / index.partition("=")[2])))
    assert len(endpoint.requests) == asked
    assert sorted((each.answer, each.turns[-1].ids) for each in episodes) == [
        ("Ostrand", (1,)),
        ("Tolvik", (1,)),
    ]


def test_fit_goes_from_documents_to_a_verdict_and_resumes(
    ray_cluster, documents, endpoint, tiny_model, tmp_path
):
    def write(messages):
        if "<search>" not in messages[0]:
            return writer(messages)
        year = re.search(r"born in (\d+)", messages[-1])
        return (
            f"<answer>{year[1]} [1]</answer>"
            if year
            else f"<search>{messages[0].rpartition(':')[2]}</search>"
        )

    endpoint.write = write
    overrides = [f"model={tiny_model}", "retrieval.encoder=words", "protocol.turn_tokens=48", "train.steps=1"]
    overrides += [
        "warm_start.episodes=4",
        "warm_start.teacher=t",
        f"warm_start.teacher_endpoint={endpoint.url}",
    ]
    own = write_rows(
        tmp_path / "own.jsonl", [{"question": f"Who led {TOWNS[i]}?", "answer": PEOPLE[i]} for i in range(3)]
    )
    arguments = {"questions": own, "overrides": overrides, "writer": "writer", "endpoint": endpoint.url}
    with pytest.raises(UserError, match="Cannot load the model"):  # Its questions outlast the mistake.
        mistake = ["warm_start.teacher_endpoint=null", f"warm_start.teacher={tmp_path}"]
        deepcontrol.fit(documents, tmp_path / "run", **arguments | {"overrides": overrides + mistake})
    verdict = deepcontrol.fit(documents, tmp_path / "run", **arguments)
    assert (verdict.verdict, verdict.questions, verdict.written) == ("unclear", 3, "yours")
    assert "not shown to be better" in str(verdict) and verdict.report.exists()
    run, asked = RunFolder(verdict.run), len(endpoint.requests)
    assert (
        run.settings().protocol.cite and json.loads(run.metrics.read_text())["validation_reward"] is not None
    )
    assert deepcontrol.fit(documents, run.path, **arguments).agent == verdict.agent
    assert len(endpoint.requests) == asked and len(run.read_metrics()) == 1
    with pytest.raises(UserError, match="began with other minutes"):
        deepcontrol.fit(documents, run.path, minutes=5, **arguments)
