"""Learns from a model's chat template what stands between messages.

Templates may rewrite earlier turns, as Qwen3 drops their thinking. So a template is rendered around
markers, and only the text between them is kept. An episode's past is never rendered again.
"""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from actors.formats.dialects import dialect_of
from deepcontrol_core.errors import UserError
from deepcontrol_core.settings import ProtocolSettings

USER, ASSISTANT, REPLY = "FIRSTUSERMARK", "ASSISTANTMARK", "SECONDUSERMARK"
TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
Message = dict[str, Any]


class ChatTemplate:
    def __init__(self, tokenizer: Any, protocol: ProtocolSettings) -> None:
        self.tokenizer, self.protocol = tokenizer, protocol
        self.name = tokenizer.name_or_path
        if not tokenizer.chat_template:
            raise UserError(f"{self.name} has no chat template. Use its instruct or chat version.")
        self.dialect = dialect_of(str(tokenizer.chat_template))
        # The system message is left out here, because some templates move it to the last user message.
        _, _, self.before_reply, self.after_reply = self._around((USER, ASSISTANT, REPLY))
        added = tokenizer.added_tokens_decoder
        first = tokenizer(self.before_reply, add_special_tokens=False)["input_ids"][:2]
        ends = [
            *[token for token in first if token in added][:1],
            *(token for token in added if added[token].content in self.dialect.turn_ends),
            tokenizer.eos_token_id,
            *self._eos_tokens(),
        ]
        self.stop_tokens = tuple(
            end
            for end in dict.fromkeys(ends)
            if end is not None and tokenizer.decode([end]) != self.dialect.within_turn
        )
        self.turn_ends = tuple(tokenizer.decode([token]) for token in self.stop_tokens)  # the usual one first

    def around_prompt(self, schemas: Sequence[Message]) -> list[str]:
        """Returns the text before and after the first user message."""
        return self._around((USER,), self.protocol.templates.system, schemas)

    def render(
        self, messages: list[Message], schemas: Sequence[Message] = (), opens_turn: bool = True
    ) -> str:
        date, tools = datetime.fromisoformat(self.protocol.date), list(schemas) or None
        source = self.tokenizer.get_chat_template(tools=tools)
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=opens_turn,
                chat_template=TODAY.sub(lambda call: json.dumps(date.strftime(call[2])), source),
                **self.protocol.template_arguments,
            )
        except (TemplateError, TypeError) as error:
            raise UserError(f"The chat template of {self.name} refuses the conversation: {error}") from None

    def _around(self, markers: Sequence[str], system: str | None = None, schemas: Sequence = ()) -> list[str]:
        messages = [{"role": "system", "content": system}] if system else []
        messages += [
            {"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(markers)
        ]
        text = self.render(messages, schemas)
        if re.findall("|".join(markers), text) != list(markers):
            raise UserError(f"The chat template of {self.name} does not show each message once, in order.")
        return re.split("|".join(markers), text)

    def _eos_tokens(self) -> list[int | None]:
        """Returns the stop tokens of the model's generation config, which may list several."""
        if not self.name:
            return []
        from transformers import GenerationConfig

        try:
            tokens = GenerationConfig.from_pretrained(self.name).eos_token_id
        except OSError:
            return []
        return tokens if isinstance(tokens, list) else [tokens]
