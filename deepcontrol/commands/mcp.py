"""`mcp`."""

import sys
from contextlib import ExitStack, closing, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from deepcontrol import stopping
from deepcontrol.commands.train import Overrides
from deepcontrol.console import say
from deepcontrol_core.errors import UserError

if TYPE_CHECKING:
    from mcp.server.mcpserver import MCPServer

app = typer.Typer()

TOKEN_VARIABLE = "DEEPCONTROL_MCP_TOKEN"


@app.command()
def mcp(
    source: Annotated[
        str, Argument(metavar="INDEX_OR_RUN", help="An index, or a run or model as for `ask`.")
    ],
    overrides: Overrides = None,
    port: Annotated[
        int | None,
        Option(min=0, max=65535, help="Serve HTTP, not standard input and output. 0 picks a port."),
    ] = None,
    host: Annotated[str, Option(help="Any but loopback needs DEEPCONTROL_MCP_TOKEN.")] = "127.0.0.1",
) -> None:
    """Serve `search` and `expand` over MCP, and for a run its agent as `ask`."""
    from deepcontrol.agent.mcp_server import create_server
    from retrieval_service.client import open_local
    from retrieval_service.index.manifest import MANIFEST

    with ExitStack() as stack:
        if Path(source, MANIFEST).exists():
            if overrides:
                raise UserError("Settings apply to a run's agent. An index takes none.")
            server = create_server(open_local(Path(source)))
        else:
            from deepcontrol.api import load_agent

            with redirect_stdout(sys.stderr):  # Standard output belongs to the protocol.
                agent = stack.enter_context(closing(load_agent(source, overrides or ())))
            server = create_server(agent.retriever, agent)
        stopping.run(server.run_stdio_async() if port is None else _serve_http(server, host, port))


async def _serve_http(server: MCPServer, host: str, port: int) -> None:
    import uvicorn

    from retrieval_service.server.http_api import RequestGuard, listen, token_for

    guarded = RequestGuard(server.streamable_http_app(host=host), token_for(host, TOKEN_VARIABLE))
    with listen(host, port) as listener:
        print(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/mcp", flush=True)
        say("Ready. Ctrl-C stops it.")
        config = uvicorn.Config(guarded, log_level="warning", timeout_graceful_shutdown=2)
        await uvicorn.Server(config).serve([listener])
