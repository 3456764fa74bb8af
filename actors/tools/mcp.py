"""The tools of an MCP server, through the official SDK."""

import asyncio
import json
import os
import shlex
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import cache, partial
from itertools import count
from typing import TYPE_CHECKING, Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.oauth import BearerAuth
from mcp.shared.exceptions import ConnectionClosedError
from referencing import Registry

from actors.tools.function import observed
from deepcontrol_core.errors import UserError
from deepcontrol_core.protocol import Action
from deepcontrol_core.settings import ProtocolSettings

if TYPE_CHECKING:
    from actors.view import EvidenceView, Observation

KEY_VARIABLE = "DEEPCONTROL_MCP_KEY_{}"  # Each server has its own, by its place in `protocol.mcp`.
START_SECONDS = 120


class Connection:
    """One for each server and process. It has its own event loop, since tools are listed outside of any."""

    def __init__(self, server: str, place: int) -> None:
        self.server, self._key_variable = server, KEY_VARIABLE.format(place)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._client: asyncio.Future[Client] | None = None
        self._holder: asyncio.Task | None = None

    def submit[Result](self, use: Callable[[Client], Awaitable[Result]], seconds: float) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(self._use(use), seconds), self._loop)

    async def _use[Result](self, use: Callable[[Client], Awaitable[Result]]) -> Result:
        if self._client is None or self._holder is None or self._holder.done():
            self._client = self._loop.create_future()
            self._holder = asyncio.create_task(self._hold(self._client))
        client, holder = self._client, self._holder
        try:
            return await use(await asyncio.shield(client))
        except ConnectionClosedError:
            if self._client is client:  # The next call starts the server again.
                self._client = None
                holder.cancel()
            raise

    async def _hold(self, opened: asyncio.Future[Client]) -> None:
        """Keeps the client open, because the task that enters it must also be the one to leave it."""
        try:
            async with self._new_client() as client:
                opened.set_result(client)
                await asyncio.Future()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if not opened.done():
                opened.set_exception(error)

    def _new_client(self) -> Client:
        if self.server.startswith(("http://", "https://")):
            token = os.environ.get(self._key_variable, "").strip()
            return Client(self.server, auth=BearerAuth(token) if token else None)
        command, *arguments = shlex.split(self.server)
        # The server inherits the environment, since a key must not stand in the saved settings.
        parameters = StdioServerParameters(command=command, args=arguments, env=dict(os.environ))
        return Client(stdio_client(parameters, errlog=sys.__stderr__ or sys.stderr))


class ServedTool:
    def __init__(self, connection: Connection, listed: types.Tool, deadline: float) -> None:
        self._connection, self._served_name, self._deadline = connection, listed.name, deadline
        self.name, self.description = listed.name, listed.description or ""
        self.parameters: dict[str, Any] = {"properties": {}, **listed.input_schema}
        self._validator = Draft202012Validator(self.parameters, registry=Registry())  # It fetches no `$ref`.

    def action(self, arguments: dict[str, Any]) -> Action:
        if problem := best_match(self._validator.iter_errors(arguments)):
            return Action("malformed", f"The arguments of {self.name} are wrong. {problem.message[:200]}.")
        return Action("tool", self.name, arguments=arguments)

    async def call(self, action: Action, view: EvidenceView, budget: int) -> Observation:
        return await observed(
            self.name, partial(self._result, action.arguments), self._deadline, view, budget
        )

    async def _result(self, arguments: dict[str, Any]) -> str:
        call = self._connection.submit(
            lambda client: client.call_tool(self._served_name, arguments), self._deadline
        )
        result = await asyncio.wrap_future(call)
        text = "\n".join(part.text for part in result.content if isinstance(part, types.TextContent))
        if result.is_error:
            raise RuntimeError(text)
        return text or json.dumps(result.structured_content, ensure_ascii=False)


def served_tools(protocol: ProtocolSettings) -> list[ServedTool]:
    servers = map(_connect, protocol.mcp, count(1))
    return [ServedTool(each, tool, protocol.tool_deadline) for each, listed in servers for tool in listed]


@cache
def _connect(server: str, place: int) -> tuple[Connection, list[types.Tool]]:
    async def list_tools(client: Client) -> list[types.Tool]:
        pages = [await client.list_tools()]
        while cursor := pages[-1].next_cursor:
            pages.append(await client.list_tools(cursor=cursor))
        return [tool for page in pages for tool in page.tools]

    connection = Connection(server, place)
    try:
        return connection, connection.submit(list_tools, START_SECONDS).result()
    except Exception as error:
        raise UserError(
            f"protocol.mcp: {server} did not list its tools ({type(error).__name__}: {error}). "
            "Give the URL of an MCP server, or a command that starts one on standard input and output."
        ) from None
