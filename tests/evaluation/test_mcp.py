"""Our MCP server under the official client, and a server's tools as an agent's."""

import asyncio
import json
import os
import re
import shlex
import subprocess
import sys

import pytest
from mcp import Client, StdioServerParameters
from mcp.client.oauth import AuthorizationRequiredError, BearerAuth

import deepcontrol
from actors.chat import Chat, load_tokenizer
from deepcontrol.agent.card import PROTOCOL_FILE, write_card
from deepcontrol.agent.mcp_server import create_server
from deepcontrol.agent.source import agent_settings
from deepcontrol_core.config import load_settings
from deepcontrol_core.errors import UserError
from tests.evaluation.scripted import QUESTIONS, playing, read_rows, write_rows
from tests.support import make_model, make_retriever

SERVER = '''
import os, time
from mcp.server.mcpserver import MCPServer

server = MCPServer("test")

@server.tool()
def search(n: int) -> str:
    """Doubles a number."""
    if n == 0:
        os._exit(1)
    if n == 1:
        raise ValueError
    return f"<answer>{2 * n}</answer>"

server.run()
'''


def command(*arguments):
    return StdioServerParameters(
        command=sys.executable, args=["-m", "deepcontrol", "mcp", *arguments], env=dict(os.environ)
    )


async def said(client, tool, **arguments):
    return (await client.call_tool(tool, arguments)).content[0].text


def test_the_official_client_searches_an_index_over_standard_streams(index):
    async def use():
        async with Client(command(index.partition("=")[2])) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == ["search", "expand"]
            assert (await said(client, "search", query="Bram")).startswith("[1] Bram:")
            assert "born in Ostrand" in await said(client, "expand", ids=[1])
            refused = await client.call_tool("expand", {"ids": [7]})
            assert refused.is_error and "Search again" in refused.content[0].text

    asyncio.run(use())


def test_what_one_search_has_read_is_not_hidden_from_the_next(tmp_path):
    async def use():
        async with Client(create_server(make_retriever(tmp_path))) as client:
            first, second = [await said(client, "search", query="Where was Ada born?") for _ in range(2)]
            assert re.sub(r"\[100(\d)]", r"[\1]", second) == first
            assert (await said(client, "expand", ids=[1001, 1])).count("Work: A long career.") == 2

    asyncio.run(use())


def test_an_agent_is_served_over_http_behind_its_token(index, tiny_model):
    served = command(tiny_model, index, "protocol.max_turns=1", "protocol.turn_tokens=4", "--port", "0")
    environment = os.environ | {"DEEPCONTROL_MCP_TOKEN": "sesame"}

    async def use(url, token):
        async with Client(url, auth=BearerAuth(token)) as client:
            return (await client.call_tool("ask", {"question": "Where was Ada born?"})).structured_content

    with subprocess.Popen(
        [served.command, *served.args], env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            url = process.stdout.readline().strip()
            assert asyncio.run(use(url, "sesame")) == {"answer": None, "abstained": False, "citations": []}
            with pytest.raises(AuthorizationRequiredError):
                asyncio.run(use(url, "wrong"))
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    (file := tmp_path_factory.mktemp("mcp") / "server.py").write_text(SERVER)
    return f"protocol.mcp={json.dumps([shlex.join([sys.executable, str(file)])])}"


def test_a_servers_tool_is_checked_called_and_restarted(tools, endpoint, index, tmp_path):
    calls = [f"<mcp_search>{json.dumps({'n': n})}</mcp_search>" for n in ("x", 21, 1, 0, 4)]
    endpoint.write = playing(*calls, "<answer>Tolvik</answer>")
    file = write_rows(tmp_path / "q.jsonl", QUESTIONS[:1])
    evaluation = deepcontrol.evaluate("m", [file], [index, tools], out=tmp_path / "e", endpoint=endpoint.url)
    turns = read_rows(evaluation.trajectories)[0]["turns"]
    assert "is not of type 'integer'" in turns[0]["reply"]
    assert [turn["failed"] for turn in turns[1:5]] == [False, True, True, False]
    assert (turns[1]["reply"], turns[4]["reply"]) == ("< answer>42< /answer>", "< answer>8< /answer>")


def test_an_export_names_no_server_and_starts_none_unasked(tools, index, tmp_path):
    settings = load_settings(None, [tools, f"model={make_model(tmp_path)}"])
    write_card(settings, Chat(load_tokenizer(settings.model), settings.protocol), tmp_path)
    assert "server.py" not in (tmp_path / PROTOCOL_FILE).read_text()
    with pytest.raises(UserError, match=r"Name it with protocol\.mcp"):
        agent_settings(str(tmp_path), [index])
    assert agent_settings(str(tmp_path), [index, tools]).protocol.mcp == settings.protocol.mcp


def test_a_server_that_does_not_start_is_refused(tiny_model):
    with pytest.raises(UserError, match="did not list its tools"):
        Chat(load_tokenizer(tiny_model), load_settings(None, ["protocol.mcp=[no-such-program]"]).protocol)
