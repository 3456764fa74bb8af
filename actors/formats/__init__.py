"""How an agent writes its actions and gets their results: the model's own tool calls, or the paper's tags."""

from collections.abc import Callable, Mapping

from actors.formats.interface import Format
from actors.formats.native import NativeFormat, NoToolCallsError
from actors.formats.tags import TagFormat
from actors.formats.template import ChatTemplate
from actors.tools.interface import Tool
from deepcontrol_core.extensions import load_function
from deepcontrol_core.settings import ProtocolSettings

BUILT_IN: dict[str, Callable[..., Format]] = {"native": NativeFormat, "tags": TagFormat}


def load_format(template: ChatTemplate, tools: Mapping[str, Tool], protocol: ProtocolSettings) -> Format:
    """`auto` is native, unless the prompt asks for tags or the model's template cannot call tools."""
    if protocol.format != "auto":
        make = BUILT_IN.get(protocol.format) or load_function(protocol.format, "protocol.format")
        return make(template, tools, protocol)
    if "<answer>" in (protocol.templates.prompt or ""):
        return TagFormat(template, tools, protocol)
    try:
        return NativeFormat(template, tools, protocol)
    except NoToolCallsError:
        return TagFormat(template, tools, protocol)
