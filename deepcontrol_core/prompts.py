"""The question and the answer inside a prompt or a chat that was written for another tool."""

import re
from typing import Any

from deepcontrol_core.errors import UserError
from deepcontrol_core.tables.cells import as_text, unflatten

# A prompt that mentions one of these tells the model how to act, in a way that contradicts our protocol.
PROTOCOL_MARK = re.compile(r"<(?:answer|search|think|tool_call)>|\\boxed\{")

_LABEL = "Question:"


def as_chat(value: Any) -> list[dict[str, Any]] | None:
    """Returns the messages, if the value is a list of them."""
    value = unflatten(value)
    is_chat = isinstance(value, list) and value and all(isinstance(m, dict) and "role" in m for m in value)
    return value if is_chat else None


def said_by(place: str, chat: list[dict[str, Any]], role: str) -> str:
    """Returns the text of a role's only message. Of several, any could be the one that is meant."""
    contents = [message.get("content") for message in chat if message["role"] == role]
    if len(contents) != 1:
        raise UserError(f"{place}: the chat has {len(contents)} {role} messages, where one is expected.")
    parts = contents[0] if isinstance(contents[0], list) else contents
    return "\n".join(as_text(place, p.get("text", p) if isinstance(p, dict) else p) for p in parts)


def split_prompt(prompt: str) -> tuple[str, str]:
    """Returns another tool's instructions, if a `Question:` follows them, and the rest of the prompt.

    Text before `Question:` that mentions no protocol may hold clues, so it stays with the question.
    """
    last_mark = max((mark.end() for mark in PROTOCOL_MARK.finditer(prompt)), default=0)
    start = max(prompt.find(_LABEL, last_mark), 0) if last_mark else 0
    question = prompt[start:].removeprefix(_LABEL)
    above, _, last_line = question.rpartition("\n")
    return prompt[:start], (above if last_line.strip() == "Answer:" else question).strip()
