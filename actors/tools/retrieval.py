"""The built-in tools, which read the corpus."""

from typing import TYPE_CHECKING, Any

from deepcontrol_core.protocol import Action, expand_action

if TYPE_CHECKING:
    from actors.view import EvidenceView, Observation


def _one_parameter(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": {name: schema}, "required": [name]}


class SearchTool:
    name = "search"
    description = "Search the documents."
    parameters = _one_parameter("query", {"type": "string"})

    def action(self, arguments: dict[str, Any]) -> Action:
        query = arguments.get("query")
        if arguments.keys() != {"query"} or not isinstance(query, str) or not query.strip():
            return Action("malformed", "Search takes one argument, query, which is text.")
        return Action("search", query.strip())

    async def call(self, action: Action, view: EvidenceView, budget: int) -> Observation:
        return await view.search(action.argument, budget)


class ExpandTool:
    name = "expand"
    description = "Read more of the search results with these ids."
    parameters = _one_parameter("ids", {"type": "array", "items": {"type": "integer"}})

    def __init__(self, max_ids: int) -> None:
        self.max_ids = max_ids

    def action(self, arguments: dict[str, Any]) -> Action:
        if arguments.keys() != {"ids"}:
            return Action("malformed", "Expand takes one argument, ids, which is a list of numbers.")
        return expand_action(arguments["ids"], self.max_ids)

    async def call(self, action: Action, view: EvidenceView, budget: int) -> Observation:
        return await view.expand(action.ids, budget)
