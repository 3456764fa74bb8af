"""What an agent can call: search, expand, a user's functions, and the tools of MCP servers."""

from actors.tools.function import FunctionTool
from actors.tools.interface import Tool
from actors.tools.retrieval import ExpandTool, SearchTool
from deepcontrol_core.errors import UserError
from deepcontrol_core.extensions import load_function
from deepcontrol_core.protocol import ACTIONS, TAGS
from deepcontrol_core.settings import ProtocolSettings


def load_tools(protocol: ProtocolSettings) -> dict[str, Tool]:
    built_in: list[Tool] = [SearchTool(), ExpandTool(protocol.max_expand)]
    tools = {tool.name: tool for tool in built_in if tool.name in ACTIONS[protocol.kind]}
    for name in protocol.tools:
        tool = FunctionTool(load_function(name, "protocol.tools"), protocol.tool_deadline)
        if tool.name in (*tools, *TAGS):
            raise UserError(f"protocol.tools: the name {tool.name} is taken. Rename {name}.")
        tools[tool.name] = tool
    if protocol.mcp:
        from actors.tools.mcp import served_tools

        for served in served_tools(protocol):
            if served.name in (*tools, *TAGS):  # Many servers have a `search` of their own.
                served.name = f"mcp_{served.name}"
            if tools.setdefault(served.name, served) is not served:
                raise UserError(f"protocol.mcp: several servers have a tool named {served.name}.")
    return tools
