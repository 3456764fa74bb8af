"""What an exported model says about itself. It may be published, so it names no path, address or token."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deepcontrol_core.settings import ProtocolSettings, Settings
from deepcontrol_core.stored import Kind

if TYPE_CHECKING:
    from actors.chat import Chat

PROTOCOL_FILE, TOOLS_FILE = "deepcontrol.json", "tools.json"
MODEL = Kind(
    "model",
    PROTOCOL_FILE,
    ("protocol",),
    f'Copy or export it again. If you edited an export yourself, delete "files" from its {PROTOCOL_FILE}.',
)
# What a stored protocol means where it is silent. These values are part of the format, so they never change.
UNSTATED = {
    "format": "tags",
    "template_arguments": {},
    "date": "2027-01-01",
    "tools": (),
    "mcp": (),
    "tool_deadline": 30,
    "cite": False,
    "search_tokens": 288,
}
WITH_TOOLS = (
    "\nGive the chat template the schemas in `{file}` as `tools`, and answer each call with a tool message."
)
WITH_TAGS = "\nStop at {stops}, and run the actions yourself."
CARD = """---
{front}
---

# A DeepControl search agent

{base}, fine-tuned with DeepControl to answer questions{tools}. The base model's
licence applies. It can misread what it finds, so check the passages that it cites.

## Use

```sh
deepcontrol index docs/ --out my-index
deepcontrol ask THIS_MODEL "Your question" retrieval.index=my-index
deepcontrol serve THIS_MODEL retrieval.index=my-index
```

The weights also load in plain transformers and vLLM. Then send this prompt as the user's message.{usage}
`{file}` has the other messages and the limits.

~~~~text
{prompt}
~~~~

## The run's settings

| Setting | Value |
|---|---|
{settings}
"""


def protocol_record(protocol: ProtocolSettings) -> dict[str, Any]:
    """Returns a decided protocol as it is stored, without the settings that equal those of `UNSTATED`."""
    record = asdict(protocol)
    return {key: value for key, value in record.items() if key not in UNSTATED or value != UNSTATED[key]}


def write_card(settings: Settings, chat: Chat, folder: Path) -> None:
    """Adds the README, the tools' schemas, and the record of the protocol and of the folder's files."""
    protocol, schemas = chat.protocol, chat.format.schemas
    if schemas:
        (folder / TOOLS_FILE).write_text(json.dumps(schemas, indent=2) + "\n")
    # The README is not listed, because people edit it before they publish a model.
    files = [
        file for file in folder.iterdir() if file.is_file() and file.name not in (PROTOCOL_FILE, "README.md")
    ]
    unnamed = replace(protocol, mcp=("unnamed",) * len(protocol.mcp))
    MODEL.write(folder, {"protocol": protocol_record(unnamed)}, files)
    usage = WITH_TOOLS.format(file=TOOLS_FILE) if schemas else ""
    if protocol.format == "tags":
        usage = WITH_TAGS.format(stops=", ".join(f"`{tag}`" for tag in chat.format.stop_strings))
    front = [
        "library_name: transformers",
        "pipeline_tag: text-generation",
        "tags: [deepcontrol, search-agent]",
    ]
    is_local = Path(settings.model).exists()
    if not is_local:
        front.append(f"base_model: {settings.model}")
    shown = {
        "protocol.kind": protocol.kind,
        "protocol.format": protocol.format,
        "warm_start.episodes": settings.warm_start.episodes,
        "learner.algorithm": settings.learner.algorithm,
        "train.steps": settings.train.steps,
        "train.questions": settings.train.questions,
        "train.samples": settings.train.samples,
        "control.schedule": list(settings.control.schedule),
        "seed": settings.seed,
    }
    card = CARD.format(
        front="\n".join(front),
        base="A chat model" if is_local else f"`{settings.model}`",
        tools=f" with the tools {', '.join(f'`{name}`' for name in chat.tools)}" if chat.tools else "",
        usage=usage,
        file=PROTOCOL_FILE,
        prompt=protocol.templates.prompt,
        settings="\n".join(f"| `{key}` | {value} |" for key, value in shown.items()),
    )
    (folder / "README.md").write_text(card, encoding="utf-8")
