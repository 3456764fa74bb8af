"""What an exported model says about itself. It may be published, so it names no path, address or token."""

from dataclasses import asdict, replace
from pathlib import Path

from deepcontrol_core.protocol import ACTIONS, CLOSING_TAGS, PROMPTS
from deepcontrol_core.settings import ProtocolSettings, Settings
from deepcontrol_core.stored import Kind

PROTOCOL_FILE = "deepcontrol.json"
MODEL = Kind(
    "model",
    PROTOCOL_FILE,
    ("protocol",),
    f'Copy or export it again. If you edited an export yourself, delete "files" from its {PROTOCOL_FILE}.',
)
CARD = """---
{front}
---

# A DeepControl search agent

{base}, fine-tuned with DeepControl to answer questions by writing the actions {actions}. The base model's
licence applies. It can misread what it finds, so check the passages that it cites.

## Use

```sh
deepcontrol index docs/ --out my-index
deepcontrol ask THIS_MODEL "Your question" retrieval.index=my-index
deepcontrol serve THIS_MODEL retrieval.index=my-index
```

The weights also load in plain transformers and vLLM. Then send this prompt as the user's message, stop at
{stops}, and run the actions yourself. `{file}` has the other messages and the limits.

~~~~text
{prompt}
~~~~

## The run's settings

| Setting | Value |
|---|---|
{settings}
"""


def spelled_out(protocol: ProtocolSettings) -> ProtocolSettings:
    """With the default prompt written in, since a later version may word it differently."""
    prompt = protocol.templates.prompt or PROMPTS[protocol.kind]
    return replace(protocol, templates=replace(protocol.templates, prompt=prompt))


def write_card(settings: Settings, folder: Path) -> None:
    """Adds the README, and the record of the protocol and of the files that the folder holds by now."""
    protocol = spelled_out(settings.protocol)
    files = [file for file in folder.iterdir() if file.is_file() and file.name != PROTOCOL_FILE]
    MODEL.write(folder, {"protocol": asdict(protocol)}, files)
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
        actions=", ".join(f"`<{name}>`" for name in ACTIONS[protocol.kind]),
        stops=", ".join(f"`{tag}`" for tag in CLOSING_TAGS),
        file=PROTOCOL_FILE,
        prompt=protocol.templates.prompt,
        settings="\n".join(f"| `{key}` | {value} |" for key, value in shown.items()),
    )
    (folder / "README.md").write_text(card, encoding="utf-8")
