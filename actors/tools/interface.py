"""The Tool seam."""

from typing import TYPE_CHECKING, Any, Protocol

from deepcontrol_core.protocol import Action

if TYPE_CHECKING:
    from actors.view import EvidenceView, Observation


class Tool(Protocol):
    name: str
    description: str
    parameters: dict[str, Any]  # a JSON schema

    def action(self, arguments: dict[str, Any]) -> Action:
        """Checks a call's arguments. Wrong ones give a malformed action that says what to change."""

    async def call(self, action: Action, view: EvidenceView, budget: int) -> Observation:
        """Runs the action, and returns a result of at most `budget` tokens."""


def schema_of(tool: Tool) -> dict[str, Any]:
    """Returns the tool as chat templates and OpenAI-compatible servers take it."""
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}
