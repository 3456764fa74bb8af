"""Turns an episode's messages into token ids, in its format, without ever re-encoding the past."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from actors.formats import load_format
from actors.formats.template import ChatTemplate
from actors.tools import load_tools
from deepcontrol_core.protocol import TAGS, fill, is_thinking
from deepcontrol_core.settings import ProtocolSettings

LINE_START = re.compile(r"(?<=\S\n)(?=\S)")
LINES = "<search_results>\n[1] One: a text.\nTwo: the next\n3 more...\n</information>\n<control>"


def load_tokenizer(model: str) -> Any:
    from transformers import AutoTokenizer

    # Mistral's own back end, which vLLM installs, has neither chat templates nor offsets.
    return AutoTokenizer.from_pretrained(model, mistral_format=False, trust_remote_code=False)


class Chat:
    def __init__(self, tokenizer: Any, protocol: ProtocolSettings) -> None:
        self.tokenizer = tokenizer
        template = ChatTemplate(tokenizer, protocol)
        self.tools = load_tools(protocol)
        self.format = load_format(template, self.tools, protocol)
        self.protocol = self.format.protocol
        self.stop_tokens = frozenset(template.stop_tokens)
        self.thought = template.dialect.thought  # what opens and closes one
        self.before_prompt, self.after_prompt = template.around_prompt(self.format.schemas)
        self._encoded = lru_cache(8192)(
            lambda text: tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        )
        # An observation is encoded to fit it, to send it and for each gold score. Where lines are tokenised
        # independently, as in byte-level vocabularies, each is done once.
        sample = self.before_prompt + LINES + LINES.join(self.format.frame("search"))
        self._by_line = self._lines_encoded(sample) == self._encoded(sample)
        added = tokenizer.added_tokens_decoder.values()
        markup = [*(t.content for t in added if t.special or t.content[0] in "<["), *self.format.markup]
        self._markup = re.compile("|".join([rf"(?i:</?(?:{'|'.join(TAGS)})>)", *map(re.escape, markup)]))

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
        message = fill(
            self.protocol.templates.prompt or "", question=self.plain(question), information=information
        )
        return self.encode(self.before_prompt + message + self.after_prompt)

    def reply(self, context: Sequence[int], message: str, tool: str = "") -> list[int]:
        """Returns the tokens that close the policy's turn, deliver a message, and open its next turn.

        The message comes from `tool`, or from the user if that is empty.
        """
        tokens = self.encode(message.join(self.format.frame(tool)))
        if context[-1] in self.stop_tokens and context[-1] in tokens[:2]:
            return tokens[tokens.index(context[-1]) + 1 :]  # the policy closed the turn itself
        return tokens

    def opening(self, turn: int) -> str:
        """Returns what opens a thought, if the template itself starts this turn inside one."""
        header = self.format.frame("search")[1] if turn else self.after_prompt
        return self.thought[0] if is_thinking(header) else ""

    def _lines_encoded(self, text: str) -> list[int]:
        return list(chain.from_iterable(map(self._encoded, LINE_START.split(text))))
