"""Turns messages into token ids with a model's own chat template, without ever re-encoding the past.

Templates may rewrite earlier turns (Qwen3 drops their thinking), so the template is rendered once around
markers, and only the text that it puts between messages is kept.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from jinja2 import TemplateError

from deepcontrol_core import protocol as language
from deepcontrol_core.errors import UserError
from deepcontrol_core.settings import ProtocolSettings

MARKERS = ("FIRSTUSERMARK", "ASSISTANTMARK", "SECONDUSERMARK")
LINE_START = re.compile(r"(?<=\S\n)(?=\S)")
LINES = "<search_results>\n[1] One: a text.\nTwo: the next\n3 more...\n</information>\n<control>"


def load_tokenizer(model: str) -> Any:
    from transformers import AutoTokenizer

    # Mistral's own back end, which vLLM installs, has neither chat templates nor offsets.
    return AutoTokenizer.from_pretrained(model, mistral_format=False, trust_remote_code=False)


class Chat:
    def __init__(self, tokenizer: Any, protocol: ProtocolSettings) -> None:
        self.tokenizer = tokenizer
        self.protocol = protocol
        self._encoded = lru_cache(8192)(
            lambda text: tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        )
        self.before_prompt, self.after_prompt = self._around(MARKERS[:1])
        _, _, self.before_reply, self.after_reply = self._around(MARKERS)
        # An observation is encoded to fit it, to send it and for each gold score. Where lines are tokenised
        # independently, as in byte-level vocabularies, each is done once.
        sample = self.before_prompt + LINES + self.before_reply + LINES + self.after_reply
        self._by_line = self._lines_encoded(sample) == self._encoded(sample)
        added = tokenizer.added_tokens_decoder
        turn_end = [token for token in self.encode(self.before_reply)[:2] if token in added][:1]
        self.stop_tokens = frozenset([*turn_end, tokenizer.eos_token_id]) - {None}
        if protocol.kind == "flat":
            self.before_reply = self.after_reply = "\n\n"
        markup = [token.content for token in added.values() if token.special or token.content[0] in "<["]
        tags = rf"(?i:</?(?:{'|'.join(language.TAGS)})>)"
        self._markup = re.compile("|".join([tags, *map(re.escape, markup)]))

    def encode(self, text: str) -> list[int]:
        return self._lines_encoded(text) if self._by_line else list(self._encoded(text))

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where in `text` each of its tokens stands."""
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded["offset_mapping"]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def plain(self, text: str) -> str:
        """Outside text, made inert: `<answer>` becomes `< answer>`, and special tokens likewise."""
        return self._markup.sub(lambda match: f"{match[0][0]} {match[0][1:]}" if match[0][1:] else " ", text)

    def prompt(self, question: str, information: str = "") -> list[int]:
        message = language.prompt(self.plain(question), information, self.protocol)
        return self.encode(self.before_prompt + message + self.after_prompt)

    def reply(self, context: Sequence[int], message: str) -> list[int]:
        """The tokens that close the policy's turn, deliver a message, and open its next turn."""
        tokens = self.encode(self.before_reply + message + self.after_reply)
        if context[-1] in self.stop_tokens and context[-1] in tokens[:2]:
            return tokens[tokens.index(context[-1]) + 1 :]  # the policy closed the turn itself
        return tokens

    def opening(self, turn: int) -> str:
        """`<think>` if the template itself starts this turn inside a thought."""
        return "<think>" if language.is_thinking(self.after_reply if turn else self.after_prompt) else ""

    def _lines_encoded(self, text: str) -> list[int]:
        return list(chain.from_iterable(map(self._encoded, LINE_START.split(text))))

    def _around(self, markers: Sequence[str]) -> list[str]:
        name, system = self.tokenizer.name_or_path, self.protocol.templates.system
        if not self.tokenizer.chat_template:
            raise UserError(f"{name} has no chat template. Use its instruct or chat version.")
        messages = [{"role": "system", "content": system}] if system else []
        messages += [
            {"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(markers)
        ]
        try:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except TemplateError as error:
            raise UserError(f"The chat template of {name} refuses the conversation: {error}") from None
        if re.findall("|".join(markers), text) != list(markers):
            raise UserError(f"The chat template of {name} does not show each message once, in order.")
        return re.split("|".join(markers), text)
