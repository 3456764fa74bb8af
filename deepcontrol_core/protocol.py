"""The language between the agent and its environment: actions in, messages out."""

import re
from dataclasses import dataclass, field
from typing import Any

from deepcontrol_core.citations import NO_ANSWER
from deepcontrol_core.records import ActionKind, Guidance
from deepcontrol_core.settings import ProtocolSettings

TAGS = ("think", "search", "expand", "answer", "search_results", "information", "control")
EXAMPLES = {
    "search": "<search>query</search>",
    "expand": '<expand>{"doc_ids": [1]}</expand>',
    "answer": "<answer>text</answer>",
}
ACTIONS = {
    "evidence": ("search", "expand", "answer"),
    "tree": ("search", "expand", "answer"),
    "flat": ("search", "answer"),
    "rag": ("answer",),
    "direct": ("answer",),
}
CITE = f"After the answer, cite the ids that show it, as in [1]. If none does, answer: {NO_ANSWER}"
_ANSWER_ONLY = (
    f"Give a short final answer as {EXAMPLES['answer']}. You may reason in <think></think> first.\n"
    "Question: {question}"
)
PROMPTS = {
    "evidence": (
        "Answer the question. Take one action a turn:\n"
        f"{EXAMPLES['search']} shows matching text.\n"
        f"{EXAMPLES['expand']} shows more around listed ids.\n"
        f"{EXAMPLES['answer']} gives a short final answer.\n"
        "You may reason in <think></think> first. Follow <control> messages.\n"
        "Question: {question}"
    ),
    "tree": (
        "Answer the question. Take one action a turn:\n"
        f"{EXAMPLES['search']} lists sources.\n"
        f"{EXAMPLES['expand']} opens listed ids.\n"
        f"{EXAMPLES['answer']} gives a short final answer.\n"
        "You may reason in <think></think> first. Follow <control> messages.\n"
        "Question: {question}"
    ),
    "flat": (
        "Answer the question. Take one action at a time:\n"
        f"{EXAMPLES['search']} returns passages in <information></information>.\n"
        f"{EXAMPLES['answer']} gives a short final answer.\n"
        "You may reason in <think></think> first.\n"
        "Question: {question}"
    ),
    "rag": "{information}\n" + _ANSWER_ONLY,
    "direct": _ANSWER_ONLY,
}

# What opens and closes a thought: in most models, in Gemma 4, and in gpt-oss.
THINK = ("<think>", "</think>")
GEMMA_THOUGHT = ("<|channel>thought\n", "<channel|>")
HARMONY_THOUGHT = ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
_THOUGHTS = (THINK, GEMMA_THOUGHT, HARMONY_THOUGHT)
_THOUGHT = re.compile(
    "|".join(rf"{re.escape(opening)}.*?(?:{re.escape(closing)}|\Z)" for opening, closing in _THOUGHTS),
    re.DOTALL,
)


@dataclass(frozen=True)
class Action:
    kind: ActionKind
    argument: str = ""  # the query, the answer or the tool's name; if malformed, what was wrong
    ids: tuple[int, ...] = ()
    arguments: dict[str, Any] = field(default_factory=dict)  # for a user's tool
    called: str = field(default="", compare=False)  # the tool whose message the reply is, if any


def is_thinking(text: str) -> bool:
    return any(text.rfind(opening) > text.rfind(closing) for opening, closing in _THOUGHTS)


def without_thoughts(text: str) -> str:
    return _THOUGHT.sub(" ", text)


def expand_action(ids: object, limit: int) -> Action:
    if not isinstance(ids, list) or not ids or any(type(number) is not int for number in ids):
        return Action("malformed", "Expand needs a list of ids.")
    if len(set(ids)) > limit:
        return Action("malformed", f"Expand at most {limit} ids.")
    return Action("expand", ids=tuple(dict.fromkeys(ids)))


def complies(action: Action, guidance: Guidance) -> bool:
    if guidance.kind == "expand":
        return action.kind == "expand" and not set(action.ids).isdisjoint(guidance.ids)
    return action.kind == ("answer" if guidance.kind == "stop" else "search")


def fill(template: str, **fields: object) -> str:
    """One pass, so that braces in a value stay text."""
    return re.sub(r"\{(\w+)\}", lambda match: str(fields.get(match[1], match[0])), template)


def with_instructions(prompt: str, protocol: ProtocolSettings, lines: str = "") -> str:
    """Returns a built-in prompt with these lines, and any request to cite, before the question."""
    return prompt.replace("Question:", f"{lines}{f'{CITE}\n' * protocol.cite}Question:")


def control_message(guidance: Guidance, protocol: ProtocolSettings) -> str:
    templates = protocol.templates
    template = {"stop": templates.stop, "continue": templates.resume, "expand": templates.expand}
    return fill(template[guidance.kind], ids=list(guidance.ids))
