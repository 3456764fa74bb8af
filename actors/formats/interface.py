"""The Format seam."""

from typing import Any, Protocol

from deepcontrol_core.protocol import Action
from deepcontrol_core.settings import ProtocolSettings


class Format(Protocol):
    """A format is made from a `ChatTemplate`, the tools by name, and the protocol's settings."""

    protocol: ProtocolSettings  # with this format's name and wording filled in
    schemas: list[dict[str, Any]]  # the tools that the chat template lists
    stop_strings: tuple[str, ...]  # each ends a turn, unless it is inside a thought
    markup: tuple[str, ...]  # strings that text from outside must not contain

    def parse(self, text: str) -> Action:
        """Returns the action in a sampled turn."""

    def write(self, action: Action) -> str:
        """Returns an action as the policy would write it."""

    def frame(self, tool: str) -> tuple[str, str]:
        """Returns the text before and after a reply from this tool, or from the user if `tool` is empty."""

    def reminder(self, problem: str) -> str:
        """Returns the reply to a malformed turn."""
