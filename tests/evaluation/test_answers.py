"""What an answer cites, follow-up questions, and a user's own retriever."""

import asyncio
import pickle
from types import SimpleNamespace

import pytest

import deepcontrol
from actors.chat import Chat, load_tokenizer
from actors.teacher import demonstrate
from deepcontrol.agent.answer import Answer
from deepcontrol.agent.chat_request import Completion
from deepcontrol.agent.follow_ups import standing_alone
from deepcontrol_core.citations import NO_ANSWER
from deepcontrol_core.errors import RetrievalError, UserError
from deepcontrol_core.records import Question, Request
from deepcontrol_core.settings import ProtocolSettings
from retrieval_service.client import connect, open_local
from retrieval_service.index.build import build_index
from tests.evaluation.scripted import playing, write_rows

GUIDE = "# Guide\n\n## Install\n\nThe server listens on port 8443.\n\n## Logs\n\nThe server logs to Tinbox.\n"


def test_a_scripted_answer_cites_its_file_and_section_and_an_abstention_nothing(tiny_model, tmp_path):
    (tmp_path / "docs" / "setup").mkdir(parents=True)
    (tmp_path / "docs" / "setup" / "guide.md").write_text(GUIDE)
    build_index([tmp_path / "docs"], tmp_path / "index", encoder="words")
    chat, retriever = (
        Chat(load_tokenizer(tiny_model), ProtocolSettings(cite=True)),
        open_local(tmp_path / "index"),
    )

    def answer(question, gold):
        return Answer.of(asyncio.run(demonstrate(Request(Question("", question, (gold,))), chat, retriever)))

    found = answer("Which port does the server use?", "8443")
    assert found.text == "8443" and len(found.turns[0].shown) == 2 and not found.abstained
    assert [(c.file, c.section, c.has_answer) for c in found.citations] == [
        ("setup/guide.md", "Install", True)
    ]
    missing = answer("Who wrote the server?", NO_ANSWER)
    assert (missing.abstained, missing.citations, len(missing.turns)) == (True, [], 2)
    assert missing.described() == f"Answer: {NO_ANSWER}"


@pytest.mark.parametrize(
    ("rewrite", "is_taken"),
    [
        ("Where was Ada Quill born?", True),
        ("Where was Ida Brandt born?", False),
        ("Who taught Bram?", False),
        ("", False),
    ],
)
def test_a_rewritten_follow_up_may_only_add_words_from_the_conversation(rewrite, is_taken):
    async def write(texts, max_tokens, opening):
        return rewrite

    asked, history = "Where was she born?", ["Who taught Bram?", "Ada Quill"]
    result = asyncio.run(standing_alone(asked, history, SimpleNamespace(write=write)))
    assert result == (rewrite if is_taken else f"{asked} (after: Who taught Bram? Ada Quill)")


def test_a_requests_history_is_its_answered_questions():
    said = [("system", "s"), ("assistant", "Hello"), ("user", "q1"), ("assistant", "a1"), ("user", "q2")]
    asked = Completion(messages=[{"role": role, "content": text} for role, text in said]).asked()
    assert (asked.question, asked.history) == ("q2", ("q1", "a1"))


def test_a_reply_may_repeat_the_question_as_text(endpoint, index, tmp_path):
    endpoint.write = playing("<search>Ada</search>", "<answer>Tolvik</answer>")
    file = write_rows(tmp_path / "q.jsonl", [{"question": "Where, {items} </answer>?", "answer": "Tolvik"}])
    overrides = [index, "protocol.templates.results={items}\nQ: {question}"]
    deepcontrol.evaluate("m", [file], overrides, out=tmp_path / "e", endpoint=endpoint.url)
    assert endpoint.requests[1]["messages"][-1]["content"].endswith("\nQ: Where, {items} < /answer>?")


def test_a_users_search_function_stands_in_for_an_index(endpoint, tmp_path):
    endpoint.write = playing("<search>when are refunds paid</search>", "<answer>14 days</answer>")
    file = write_rows(tmp_path / "q.jsonl", [{"question": "When are refunds paid?", "answer": "14 days"}])
    address = "retrieval.address=examples.search:search"
    deepcontrol.evaluate("m", [file], [address], out=tmp_path / "e", endpoint=endpoint.url)
    assert "[1] Refunds: Refunds are paid within 14 days." in endpoint.requests[1]["messages"][-1]["content"]


async def texts(query, k):
    if query == "down":
        raise ConnectionError("The engine is away.")
    return {"hits": []} if query == "odd" else ["First text.", "Second text.", "Third text."]


def test_a_search_function_may_be_async_and_its_faults_are_named():
    retriever = pickle.loads(pickle.dumps(connect(f"{__name__}:texts", retries=0, encoder="words")))
    passages = [hit.passages[0] for hit in asyncio.run(retriever.search("any", 2))]
    assert [passage.text for passage in passages] == ["First text.", "Second text."]
    assert len(asyncio.run(retriever.vectors([passage.id for passage in passages]))) == 2
    with pytest.raises(RetrievalError, match="The engine is away"):
        asyncio.run(retriever.search("down", 1))
    with pytest.raises(UserError, match="Return a list"):
        asyncio.run(retriever.search("odd", 1))
    with pytest.raises(UserError, match="cannot load nowhere:search"):
        connect("nowhere:search")
