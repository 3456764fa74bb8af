"""The paper's format: each action is a pair of tags, and each result is a user message."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from actors.formats.template import ChatTemplate
from actors.tools.interface import Tool
from deepcontrol_core.protocol import (
    ACTIONS,
    EXAMPLES,
    PROMPTS,
    Action,
    expand_action,
    fill,
    with_instructions,
    without_thoughts,
)
from deepcontrol_core.settings import ProtocolSettings


class TagFormat:
    def __init__(self, template: ChatTemplate, tools: Mapping[str, Tool], protocol: ProtocolSettings) -> None:
        self._template = template
        self._functions = {name: tool for name, tool in tools.items() if name not in EXAMPLES}
        self._examples = {name: EXAMPLES[name] for name in ACTIONS[protocol.kind]}
        offers = ""
        for name, tool in self._functions.items():
            self._examples[name] = (
                f"<{name}>{json.dumps(dict.fromkeys(tool.parameters['properties'], '...'))}</{name}>"
            )
            offers += f"{self._examples[name]} {tool.description}\n"
        prompt = protocol.templates.prompt or with_instructions(PROMPTS[protocol.kind], protocol, offers)
        self.protocol = replace(protocol, format="tags", templates=replace(protocol.templates, prompt=prompt))
        self.schemas: list[dict[str, Any]] = []
        self.stop_strings = tuple(f"</{name}>" for name in (*EXAMPLES, *self._functions))
        self.markup = tuple(f"<{slash}{name}>" for name in self._functions for slash in ("", "/"))
        self._tag = re.compile(f"<(/?)({'|'.join([*EXAMPLES, *self._functions])})>")

    def parse(self, text: str) -> Action:
        """Whatever follows the action's closing tag is ignored."""
        text = without_thoughts(text)
        tags = list(self._tag.finditer(text))[:2]
        if len(tags) < 2 or tags[0][1] or tags[1][0] != f"</{tags[0][2]}>":
            return Action("malformed", "That was not a complete action.")
        name, content = tags[0][2], text[tags[0].end() : tags[1].start()].strip()
        if name not in self._examples:
            return Action("malformed", f"There is no {name} action.")
        if not content:
            return Action("malformed", f"The {name} was empty.")
        if name == "expand":
            return expand_action(_arguments(content).get("doc_ids"), self.protocol.max_expand)
        if name in self._functions:
            return self._functions[name].action(_arguments(content))
        return Action("search" if name == "search" else "answer", content)

    def write(self, action: Action) -> str:
        if action.kind == "answer":
            return fill(self.protocol.templates.answer, text=action.argument)
        if action.kind == "tool":
            return f"<{action.argument}>{json.dumps(action.arguments, default=str)}</{action.argument}>"
        content = json.dumps({"doc_ids": action.ids}) if action.kind == "expand" else action.argument
        return f"<{action.kind}>{content}</{action.kind}>"

    def frame(self, tool: str) -> tuple[str, str]:
        if self.protocol.kind == "flat":  # Search-R1 keeps the whole episode in one assistant message.
            return "\n\n", "\n\n"
        return self._template.before_reply, self._template.after_reply

    def reminder(self, problem: str) -> str:
        return fill(
            self.protocol.templates.reminder, problem=problem, actions=" or ".join(self._examples.values())
        )


def _arguments(content: str) -> dict[str, Any]:
    try:
        arguments = json.loads(content)
    except ValueError, RecursionError:
        return {}
    return arguments if isinstance(arguments, dict) else {}
