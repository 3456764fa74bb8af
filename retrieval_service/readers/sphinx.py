"""Teaches docutils to read the directives and roles of Sphinx and its extensions, without running them."""

import re
from typing import Any

from docutils import nodes, utils
from docutils.parsers.rst import Directive, directives, roles
from docutils.statemachine import StringList

_DIRECTIVE = re.compile(r"\.\. {1,8}(\w[\w.:+-]{0,60}?) ?::(?!\S)")
_ROLE = re.compile(r":(\w[\w.:+-]{0,60}):(?=`)")
_OPTION = re.compile(r":([\w -]+):(?: +(.*))?")

_LEFT_TO_DOCUTILS = {"csv-table", "list-table", "replace", "table", "unicode"}
# These show nothing, or only navigation, or what stands in another file.
_SILENT = {
    *(
        "autosummary",
        "codeauthor",
        "contents",
        "currentmodule",
        "default-domain",
        "default-role",
        "highlight",
    ),
    *("image", "include", "index", "literalinclude", "meta", "moduleauthor", "program", "raw", "role"),
    *("sectionauthor", "sectnum", "tabularcolumns", "target-notes", "testcleanup", "testsetup", "toctree"),
}
_CODE = re.compile(
    r"code|code-block|sourcecode|parsed-literal|productionlist|doctest|test(code|output)|math"
    r"|ipython|jupyter-execute|plot|prompt|code-tab|(di)?graph(viz)?|mermaid|uml"
)
_DESCRIPTION = re.compile(
    r"\w*(function|method|class|exception|attribute|property|data|decorator|option|member|macro|struct)"
    r"|type|var|enum|envvar|confval|describe|object"
)
# The argument of these is a file, a condition or a style, and not text.
_WRAPPERS = {"figure", "only", "ifconfig", "container", "rst-class", "cssclass", "glossary", "tabs", "hlist"}
_WRAPPERS |= {"module", "compound", "epigraph", "tab-set", "grid"}
_TITLED = {"admonition", "topic", "sidebar", "rubric", "tab", "group-tab", "tab-item", "dropdown", "centered"}
_LABELS = {
    "seealso": "See also:",
    "versionadded": "Added in version",
    "versionchanged": "Changed in version",
    "versionremoved": "Removed in version",
    "deprecated": "Deprecated since version",
}


def register_names(text: str) -> None:
    """Registers each directive and role that `text` uses, since docutils drops the text of unknown ones."""
    for name in {name.lower() for name in _DIRECTIVE.findall(text)} - _LEFT_TO_DOCUTILS:
        directives.register_directive(name, _AnyDirective)
    for name in set(_ROLE.findall(text)):
        roles.register_local_role(name, _any_role)


def _any_role(name: str, source: str, text: str, *_: Any, **__: Any) -> tuple[list[Any], list[Any]]:
    """Shows what Sphinx shows: `the guide <target>` as "the guide", and `~package.name` as "name"."""
    name = name.lower()
    if name in ("math", "code"):
        return [nodes.Text(utils.unescape(text, restore_backslashes=True))], []
    if text.endswith(">") and (title := text.rpartition("<")[0])[-1:].isspace():
        text = title.rstrip()
    elif name in ("pep", "rfc"):
        text = f"{name.upper()} {text}"
    elif name not in ("file", "samp", "literal", "kbd") and re.fullmatch(r"[~!][\w.]+(\(\))?", text):
        text = text[1:].rpartition(".")[2] if text[0] == "~" else text[1:]
    return [nodes.Text(text)], []


class _AnyDirective(Directive):
    """Reads a directive by its kind. One that is unknown keeps its name as a label, and its text."""

    has_content = True

    def run(self) -> list[nodes.Node]:
        name = self.name.lower()
        kind = name.rpartition(":")[2]  # without a domain such as `py:`
        if kind in _SILENT:
            return []
        argument, options, body = self._parts(one_line=bool(_CODE.fullmatch(kind)) and kind != "math")
        if _CODE.fullmatch(kind):
            code = "\n".join([*argument, *body] if kind == "math" else body).strip("\n")
            return [*self._label(options.get("caption", "")), nodes.literal_block(code, code)]
        content = nodes.container()
        if kind not in _WRAPPERS and (kind != name or _DESCRIPTION.fullmatch(kind)):
            self.state.nested_parse(body, self.content_offset, content)
            lines = "\n".join(argument).replace("\\\n", "").splitlines()
            signatures = [nodes.term(line, line, classes=["sig"]) for line in lines]
            return [nodes.definition_list("", *signatures, nodes.definition("", content))]
        if kind in _WRAPPERS or kind in _TITLED:
            label = " ".join(argument) if kind in _TITLED else ""
            opening = [options["synopsis"]] if "synopsis" in options else []
        elif kind in _LABELS and kind != "seealso":
            version, _, rest = " ".join(argument).partition(" ")
            label, opening = "", [f"{_LABELS[kind]} {version}{':' if rest or body else '.'} {rest}"]
        else:
            label, opening = _LABELS.get(kind, f"{kind.capitalize()}:"), argument
        self.state.nested_parse(StringList([*opening, "", *body], ""), self.content_offset, content)
        return [*self._label(label), content]

    def _parts(self, one_line: bool) -> tuple[list[str], dict[str, str], StringList]:
        """Splits the block into the lines of its argument, its options and its body."""
        lines, options = self.content, {}
        head = self.block_text.split("\n", 2)
        adjoining = len(lines) if len(head) > 1 and head[1].strip() else 0
        at = 1 if head[0].partition("::")[2].strip() else 0
        while not one_line and at < adjoining and lines[at].strip() and not _OPTION.fullmatch(lines[at]):
            at += 1
        argument = [line.strip() for line in lines[:at]]
        while at < adjoining and (option := _OPTION.fullmatch(lines[at])):
            options[option[1]], at = option[2] or "", at + 1
            while at < adjoining and lines[at].startswith(" "):
                options[option[1]], at = f"{options[option[1]]} {lines[at].strip()}", at + 1
        return argument, options, lines[at:]

    def _label(self, text: str) -> list[nodes.Node]:
        children, _ = self.state.inline_text(text, self.lineno)
        return [nodes.paragraph(text, "", *children, classes=["admonition-title"])] if text else []
