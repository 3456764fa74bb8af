"""The model's own format: tools are schemas, results are tool messages, and a plain reply answers."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from actors.formats.template import ASSISTANT, REPLY, USER, ChatTemplate, Message
from actors.tools.interface import Tool, schema_of
from deepcontrol_core.errors import UserError
from deepcontrol_core.protocol import Action, fill, is_thinking, with_instructions, without_thoughts
from deepcontrol_core.settings import ProtocolSettings, Templates

_AGENT = "Search for the evidence, then reply with the answer alone, in a few words.\nQuestion: {question}"
_BRIEFLY = "Question: {question}\nReply with the answer alone, in at most five words."
PROMPTS = {"rag": "{information}\n\n" + _BRIEFLY, "direct": _BRIEFLY}
# These replace the default templates, which are written for the tags.
WORDING = {
    "results": "{items}",
    "information": "{items}",
    "reminder": "{problem} Reply with {actions}.",
    "stop": "Stop searching, and reply with the answer alone.",
    "resume": "Search again before you answer.",
    "expand": "Expand {ids}.",
    "notice": "This is your last turn. Reply with the answer alone.",
}
CALL_ID = "call00001"  # Mistral's template demands nine characters.


class NoToolCallsError(UserError):
    """The model's chat template has no tool calls that can be written and read back."""


class NativeFormat:
    def __init__(self, template: ChatTemplate, tools: Mapping[str, Tool], protocol: ProtocolSettings) -> None:
        self._template, self._tools = template, tools
        self._call_tags = template.dialect.call_tags
        given = protocol.templates
        defaults = WORDING | {"answer": _before_answer(template) + "{text}"}
        wording = {
            name: text for name, text in defaults.items() if getattr(given, name) == getattr(Templates, name)
        }
        prompt = given.prompt or with_instructions(PROMPTS.get(protocol.kind, _AGENT), protocol)
        self.protocol = replace(protocol, format="native", templates=replace(given, prompt=prompt, **wording))
        self.schemas = [schema_of(tool) for tool in tools.values()]
        self.markup: tuple[str, ...] = (*self._call_tags, "<tool_response>", "</tool_response>")
        self.stop_strings: tuple[str, ...] = self._call_tags[1:] if tools else ()
        self._turn_end = re.compile("|".join(map(re.escape, template.turn_ends)))
        self._tool_frame = cache(self._tool_frame)  # type: ignore[method-assign]
        self._response_template = self._choose_response_template() if tools else None

    def parse(self, text: str) -> Action:
        if is_thinking(text):
            return Action("malformed", "The turn ended inside a thought.")
        text = without_thoughts(text)
        calls, content = self._read(text, self._response_template) if self._tools else ([], text)
        content = self._turn_end.sub("", content).replace(self._template.dialect.answer_header, "").strip()
        if not calls and not any(tag in text for tag in self._call_tags) and calls is not None:
            if not self._turn_end.search(text):
                return Action("malformed", "That reply was too long.")
            return Action("answer", content) if content else Action("malformed", "That reply was empty.")
        action = self._action(calls or [])
        return replace(action, called=action.called or next(iter(self._tools), ""))

    def write(self, action: Action) -> str:
        if action.kind == "answer":
            return fill(self.protocol.templates.answer, text=action.argument) + self._template.turn_ends[0]
        if action.kind == "tool":
            return self._written_call(action.argument, action.arguments)
        arguments = {"ids": list(action.ids)} if action.kind == "expand" else {"query": action.argument}
        return self._written_call(action.kind, arguments)

    def frame(self, tool: str) -> tuple[str, str]:
        if tool in self._tools:
            return self._tool_frame(tool)
        return self._template.before_reply, self._template.after_reply

    def reminder(self, problem: str) -> str:
        actions = f"one call of {' or '.join(self._tools)}, or " * bool(self._tools) + "the answer alone"
        return fill(self.protocol.templates.reminder, problem=problem, actions=actions)

    def _action(self, calls: list[Any]) -> Action:
        if len(calls) > 1:
            return Action("malformed", "Call one tool at a time.")
        match calls:
            case [{"name": str(name), "arguments": dict(arguments)}] if name in self._tools:
                return replace(self._tools[name].action(arguments), called=name)
            case [{"name": str(name)}] if name not in self._tools:
                return Action("malformed", f"There is no tool named {json.dumps(name[:40])}.")
        return Action("malformed", "That was not a valid tool call with a name and arguments.")

    def _read(self, text: str, response_template: Any) -> tuple[list[Any] | None, str]:
        """Returns a turn's calls and its other text. The calls are None if one could not be parsed."""
        try:
            message = self._template.tokenizer.parse_response(
                text, response_template, prefix="", tools=self.schemas
            )
            return [call["function"] for call in message.get("tool_calls") or []], message.get(
                "content"
            ) or ""
        except ValueError, TypeError, KeyError, AttributeError, RecursionError:
            return None, ""

    def _choose_response_template(self) -> Any:
        """Returns the first one that reads back a call which the chat template wrote."""
        name, arguments = next(iter(self._tools)), {"query": "a probe"}
        own = getattr(self._template.tokenizer, "response_template", None)
        try:
            lists_tools = self._tools[name].description[:12] in self._template.around_prompt(self.schemas)[0]
            self._tool_frame(name)
            call = self._written_call(name, arguments)
        except UserError, ValueError:
            lists_tools = False
        known = [
            {
                "start_anchor": ASSISTANT,
                "fields": {"tool_calls": syntax | {"repeats": True}, "content": {"content": "text"}},
            }
            for syntax in self._template.dialect.calls
        ]
        for candidate in ([own] if own else []) + known if lists_tools else ():
            if self._read(call, candidate)[0] == [{"name": name, "arguments": arguments}]:
                return candidate
        raise NoToolCallsError(
            f"The chat template of {self._template.name} has no tool calls that transformers can parse. "
            "Set protocol.format=tags, or use a model that was trained to call tools."
        )

    def _written_call(self, name: str, arguments: Message) -> str:
        """Returns a call as the template writes it, without the header of its turn."""
        template, asked = self._template, _call_messages(name, arguments)[:1]
        text = template.render(_call_messages(name, arguments), self.schemas, opens_turn=False)
        said = template.render([*asked, {"role": "assistant", "content": ASSISTANT}], self.schemas, False)
        for header in (template.render(asked, self.schemas), said[: said.index(ASSISTANT)]):
            if text.startswith(header):
                call = text.removeprefix(header)
                call = call.partition(template.dialect.thought[1])[2] if is_thinking(header) else call
                call = call.lstrip("\n").rstrip()  # A space before a call is part of the harmony format.
                end = self._turn_end.search(call)
                return (
                    call[: end.start()]
                    if end and self._call_tags[1] in call[: end.start()]
                    else call[: end.end() if end else None]
                )
        raise ValueError("The template starts a tool call in another way than a reply.")

    def _tool_frame(self, name: str) -> tuple[str, str]:
        result = {"role": "tool", "name": name, "tool_call_id": CALL_ID, "content": REPLY}
        text = self._template.render([*_call_messages(name, {"query": ASSISTANT}), result], self.schemas)
        before, after = text[text.index(ASSISTANT) :].split(REPLY)
        if not (end := self._turn_end.search(before)):
            raise ValueError("No stop token ends a tool call.")
        return before[end.start() :], after


def _before_answer(template: ChatTemplate) -> str:
    """Returns the empty thought that a template such as Qwen3's writes between the header and an answer."""
    asked = [{"role": "user", "content": USER}]
    header = template.render(asked)
    said = template.render([*asked, {"role": "assistant", "content": ASSISTANT}], opens_turn=False)
    is_closed = said.startswith(header) and not is_thinking(header)
    return said[len(header) : said.index(ASSISTANT)] if is_closed else ""


def _call_messages(name: str, arguments: Message) -> list[Message]:
    call = {"id": CALL_ID, "type": "function", "function": {"name": name, "arguments": arguments}}
    return [{"role": "user", "content": USER}, {"role": "assistant", "content": "", "tool_calls": [call]}]
