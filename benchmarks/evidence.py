"""How often one search for the question shows its answer, and in how many tokens, under each protocol."""

import argparse
import asyncio
import json
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from actors.chat import Chat, load_tokenizer
from actors.view import EvidenceView
from deepcontrol_core.config import load_settings
from deepcontrol_core.evidence import Retriever
from deepcontrol_core.questions import read_questions
from deepcontrol_core.records import Question
from deepcontrol_core.scores import contains_answer
from retrieval_service.client import open_local

KINDS = ("rag", "evidence", "tree")
UNLIMITED = 10**6  # RAG is shown its passages whole.


async def measure(chat: Chat, retriever: Retriever, questions: list[Question]) -> dict[str, float]:
    budget = UNLIMITED if chat.protocol.kind == "rag" else chat.protocol.observation_tokens
    seen = await asyncio.gather(
        *(EvidenceView(retriever, chat).search(q.question, budget) for q in questions)
    )
    texts = [" ".join(f"{item.title} {item.text}" for item in each.items) for each in seen]
    return {
        "answer_shown": fmean(
            contains_answer(text, q.golden_answers) for text, q in zip(texts, questions, strict=True)
        ),
        "tokens": fmean(len(chat.encode(each.text)) for each in seen),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("index", type=Path)
    parser.add_argument("questions")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    settings = load_settings(None, ["model=ibm-granite/granite-4.0-350m", *arguments.overrides])
    tokenizer, retriever = load_tokenizer(settings.model), open_local(arguments.index)
    questions = read_questions(arguments.questions)
    chats = {kind: Chat(tokenizer, replace(settings.protocol, kind=kind)) for kind in KINDS}  # type: ignore[arg-type]
    print(
        json.dumps({kind: asyncio.run(measure(chat, retriever, questions)) for kind, chat in chats.items()})
    )


if __name__ == "__main__":
    main()
