"""An index, and the agent that was trained on it, as the tools of an MCP server."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import count, groupby
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from actors.endpoint import endpoint_chat
from actors.view import EvidenceView
from deepcontrol.agent.chat_request import QUESTION_CHARACTERS
from deepcontrol_core.errors import RetrievalError, UserError
from deepcontrol_core.evidence import Retriever
from deepcontrol_core.settings import ProtocolSettings, Templates

if TYPE_CHECKING:
    from deepcontrol.agent.local import Agent

# The clients are large models, so they are shown more than a small agent is.
PROTOCOL = ProtocolSettings(
    search_tokens=512,
    observation_tokens=2048,
    max_expand=5,
    templates=Templates(results="{items}", information="{items}", passage="{title} ({corpus_id}): {text}"),
)
# Each search has a block of ids, so that no client's reading changes what another is shown.
BLOCK, KEPT_SEARCHES = 1000, 1000
READS = ToolAnnotations(read_only_hint=True, open_world_hint=False)


def create_server(retriever: Retriever, agent: Agent | None = None) -> MCPServer:
    server = MCPServer("deepcontrol", log_level="WARNING")
    chat, blocks = endpoint_chat(PROTOCOL), count()
    views: LRUCache[int, EvidenceView] = LRUCache(KEPT_SEARCHES)

    @server.tool(annotations=READS, structured_output=False)
    async def search(query: str) -> str:
        """Search the documents. Each hit has an id in brackets, its place, and the text that matched."""
        block = next(blocks)
        views[block] = view = EvidenceView(retriever, chat, first_id=block * BLOCK + 1)
        with _as_tool_errors():
            return (await view.search(query, PROTOCOL.observation_tokens)).text

    @server.tool(annotations=READS, structured_output=False)
    async def expand(ids: list[int]) -> str:
        """Read more around these ids: the whole passage, then its section. Repeat the call to read on."""
        if not 0 < len(ids := sorted(set(ids))) <= PROTOCOL.max_expand:
            raise ToolError(f"Give 1 to {PROTOCOL.max_expand} ids.")
        for number in ids:
            view = views.get(number // BLOCK)
            if not (view and view.knows(number) and len(view.numbers) < BLOCK // 2):
                raise ToolError(f"{number} is no id of a recent search. Search again.")
        by_search = [(views[block], list(own)) for block, own in groupby(ids, lambda number: number // BLOCK)]
        with _as_tool_errors():
            seen = [await view.expand(own, PROTOCOL.observation_tokens) for view, own in by_search]
        return "\n".join(observation.text for observation in seen)

    if agent:

        @server.tool(annotations=READS)
        async def ask(question: str) -> dict[str, Any]:
            """Have an agent that was trained on these documents search them, and answer with citations."""
            if len(question) > QUESTION_CHARACTERS:
                raise ToolError(f"A question has at most {QUESTION_CHARACTERS:,} characters.")
            with _as_tool_errors():
                answer = await agent.answer(question)
            citations = [asdict(citation) for citation in answer.citations]
            return {"answer": answer.text, "abstained": answer.abstained, "citations": citations}

    return server


@contextmanager
def _as_tool_errors() -> Iterator[None]:
    """The SDK hides the message of any other exception from the client."""
    try:
        yield
    except (UserError, RetrievalError) as error:
        raise ToolError(str(error)) from None
