"""The language between the agent and its environment: actions in, messages out."""

import json
import re
from dataclasses import dataclass

from deepcontrol_core.records import ActionKind, Guidance
from deepcontrol_core.settings import ProtocolSettings

TAGS = ("think", "search", "expand", "answer", "search_results", "information", "control")
EXAMPLES = {
    "search": "<search>query</search>",
    "expand": '<expand>{"doc_ids": [1]}</expand>',
    "answer": "<answer>text</answer>",
}
ACTIONS = {
    "tree": ("search", "expand", "answer"),
    "flat": ("search", "answer"),
    "rag": ("answer",),
    "direct": ("answer",),
}
_ANSWER_ONLY = (
    f"Give a short final answer as {EXAMPLES['answer']}. You may reason in <think></think> first.\n"
    "Question: {question}"
)
PROMPTS = {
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

_THOUGHT = re.compile(r"<think>.*?(?:</think>|\Z)", re.DOTALL)
_ACTION_TAG = re.compile(r"<(/?)(search|expand|answer)>")
CLOSING_TAGS = tuple(f"</{name}>" for name in EXAMPLES)


@dataclass(frozen=True)
class Action:
    kind: ActionKind
    argument: str = ""  # the query or the answer; if malformed, what was wrong
    ids: tuple[int, ...] = ()


def is_thinking(text: str) -> bool:
    return text.rfind("<think>") > text.rfind("</think>")


def parse_action(text: str, protocol: ProtocolSettings) -> Action:
    """The action in a turn that the policy sampled. Whatever follows its closing tag is ignored."""
    text = _THOUGHT.sub(" ", text)
    tags = list(_ACTION_TAG.finditer(text))[:2]
    if len(tags) < 2 or tags[0][1] or tags[1][0] != f"</{tags[0][2]}>":
        return Action("malformed", "That was not a complete action.")
    name, content = tags[0][2], text[tags[0].end() : tags[1].start()].strip()
    if name not in ACTIONS[protocol.kind]:
        return Action("malformed", f"There is no {name} action.")
    if not content:
        return Action("malformed", f"The {name} was empty.")
    if name == "expand":
        return _parse_expand(content, protocol.max_expand)
    return Action("search" if name == "search" else "answer", content)


def _parse_expand(content: str, limit: int) -> Action:
    try:
        ids = json.loads(content)["doc_ids"]
    except ValueError, TypeError, KeyError, RecursionError:
        ids = None
    if not isinstance(ids, list) or not ids or any(type(number) is not int for number in ids):
        return Action("malformed", "Expand needs a list of ids.")
    if len(set(ids)) > limit:
        return Action("malformed", f"Expand at most {limit} ids.")
    return Action("expand", ids=tuple(dict.fromkeys(ids)))


def write_action(action: Action, protocol: ProtocolSettings) -> str:
    """The inverse of `parse_action`."""
    if action.kind == "answer":
        return fill(protocol.templates.answer, text=action.argument)
    content = json.dumps({"doc_ids": action.ids}) if action.kind == "expand" else action.argument
    return f"<{action.kind}>{content}</{action.kind}>"


def complies(action: Action, guidance: Guidance) -> bool:
    if guidance.kind == "expand":
        return action.kind == "expand" and not set(action.ids).isdisjoint(guidance.ids)
    return action.kind == ("answer" if guidance.kind == "stop" else "search")


def fill(template: str, **fields: object) -> str:
    """One pass, so that braces in a value stay text."""
    return re.sub(r"\{(\w+)\}", lambda match: str(fields.get(match[1], match[0])), template)


def prompt(question: str, information: str, protocol: ProtocolSettings) -> str:
    return fill(
        protocol.templates.prompt or PROMPTS[protocol.kind], question=question, information=information
    )


def reminder(problem: str, protocol: ProtocolSettings) -> str:
    actions = " or ".join(EXAMPLES[name] for name in ACTIONS[protocol.kind])
    return fill(protocol.templates.reminder, problem=problem, actions=actions)


def control_message(guidance: Guidance, protocol: ProtocolSettings) -> str:
    templates = protocol.templates
    template = {"stop": templates.stop, "continue": templates.resume, "expand": templates.expand}
    return fill(template[guidance.kind], ids=list(guidance.ids))
