"""The ways in which families of models mark their tool calls and their thoughts."""

from dataclasses import dataclass
from typing import Any

from deepcontrol_core.protocol import GEMMA_THOUGHT, HARMONY_THOUGHT, THINK


@dataclass(frozen=True)
class Dialect:
    call_tags: tuple[str, str]  # what opens and closes a call
    calls: tuple[dict[str, Any], ...]  # each is one way for transformers' response parser to read a call
    thought: tuple[str, str] = THINK
    turn_ends: tuple[str, ...] = ()  # tokens that end a turn, even if the generation config omits them
    within_turn: str | None = None  # a token that ends a message, but not the turn
    answer_header: str = ""


_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
# Granite and Qwen3 write a call as JSON, and Qwen3.5 writes it as elements.
USUAL = Dialect(
    ("<tool_call>", "</tool_call>"),
    (
        {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "content": "json",
            "transform": {"function": "{content}"},
        },
        {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>\w+)>",
            "close_pattern": r"</function>\s*</tool_call>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>\w+)>\n?(?P<value>.*?)\n?</parameter>"},
            "transform": _NAMED,
        },
    ),
)
GEMMA_4 = Dialect(
    ("<|tool_call>", "<tool_call|>"),
    (
        {
            "open_pattern": r"<\|tool_call>call:(?P<name>\w+)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": _NAMED,
        },
    ),
    GEMMA_THOUGHT,
    turn_ends=("<turn|>", "<|tool_response>"),
)
# The template of gpt-oss names the recipient before the channel, and the model may name it after.
HARMONY = Dialect(
    ("to=functions.", "<|call|>"),
    (
        {
            "open_pattern": r"to=functions\.(?P<name>\w+)[^{]*?<\|message\|>",
            "close": "<|call|>",
            "content": "json",
            "transform": _NAMED,
        },
    ),
    HARMONY_THOUGHT,
    turn_ends=("<|return|>", "<|call|>"),
    within_turn="<|end|>",
    answer_header="<|channel|>final<|message|>",
)


def dialect_of(chat_template: str) -> Dialect:
    return next((each for each in (GEMMA_4, HARMONY) if each.call_tags[1] in chat_template), USUAL)
