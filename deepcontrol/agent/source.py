"""From MODEL_OR_RUN and overrides to the settings that it runs with."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from deepcontrol.agent.card import MODEL, PROTOCOL_FILE, UNSTATED
from deepcontrol.cluster import connection
from deepcontrol.console import warn
from deepcontrol.runs.folder import RunFolder
from deepcontrol.runs.model_folder import check_model
from deepcontrol.shipped import find_config
from deepcontrol.training.indexes import FIXED_BY_INDEX, check_index
from deepcontrol_core import hub
from deepcontrol_core.config import listed, load_settings
from deepcontrol_core.errors import UserError
from deepcontrol_core.settings import RetrievalSettings, RewardSettings, Settings
from retrieval_service import client
from retrieval_service.clients.batching import BatchedRetriever

SOURCES = ("address", "index", "corpus")
IN_USE = ("protocol.", "retrieval.", "rollout.", "device", "dtype", "threads", "train.deadline")
NAME_A_MODEL = "Name a run's folder, a model's folder, or OWNER/NAME on the hub, if that can be reached."


def as_run(name: str | Path) -> RunFolder | None:
    folder = RunFolder(Path(name))
    return folder if folder.is_run else None


def agent_settings(
    name: str,
    overrides: Sequence[str] = (),
    config: str | None = None,
    remote: bool = False,
    scores: bool = False,
) -> Settings:
    """The protocol is the model's own, and the retriever its run's, unless `config` or `overrides` say.

    Devices and workers are never inherited: they describe the machine that trained it.
    A `remote` name is one that only an endpoint knows. For a command that `scores`, the reward is the run's.
    """
    overrides = listed(overrides)
    changed = {override.partition("=")[0] for override in overrides}
    in_use = (*IN_USE, "reward.") if scores else IN_USE
    load_settings(None, [each for each in overrides if not each.startswith(in_use)])  # names a typo first
    if idle := sorted(key for key in changed if not key.startswith(in_use) or key == "rollout.temperature"):
        raise UserError(f"{idle[0]} only affects training. Leave it out.")

    protocol: dict[str, Any] = {}
    retrieval, reward = RetrievalSettings(), RewardSettings()
    if not remote and (run := as_run(name)):
        if not run.model.is_dir():
            raise UserError(f"{name} has no model yet. Finish it with the same `deepcontrol train` command.")
        if (step := run.model_step) and (trained_for := len(run.read_metrics())) > step:
            warn(f"{name} has reached step {trained_for}, but its model is step {step}'s until it finishes.")
        trained, name = run.settings(), str(run.model)
        protocol, retrieval, reward = asdict(trained.protocol), trained.retrieval, trained.reward
        if (index := run.inputs / "index").is_dir():
            retrieval = replace(retrieval, address=None, index=str(index), corpus=())
    if not remote:
        check_model(Path(name))
        if model_file(name, "config.json") is None:
            raise UserError(f"Found no run or model {name}. {NAME_A_MODEL}")
        exported = _exported_protocol(name)
        if exported and not protocol and not config:
            _refuse_unasked_code(name, exported, changed)
        protocol = exported | {"mcp": protocol.get("mcp", ())} if exported else protocol
    if config:
        given = load_settings(find_config(config))
        protocol = asdict(given.protocol)
        retrieval = given.retrieval if _has_source(given.retrieval) else retrieval
    if any(f"retrieval.{source}" in changed for source in SOURCES):
        retrieval = replace(retrieval, address=None, index=None, corpus=())

    if protocol and "protocol.format" in changed and f"protocol.format={protocol['format']}" not in overrides:
        protocol["templates"] = {"system": protocol["templates"]["system"]}  # The rest is format-specific.
    inherited = [*_overrides("protocol", protocol), *_overrides("retrieval", asdict(retrieval))]
    if "reward.judge" in changed:  # The run's endpoint was named for the run's judge alone.
        reward = replace(reward, judge_endpoint=None, function=None)
    inherited += _overrides("reward", asdict(reward) if scores else {})
    if "protocol.kind" in changed and f"protocol.kind={protocol.get('kind')}" not in overrides:
        inherited.append("protocol.cite=false")
        inherited.append("protocol.templates.prompt=null")  # it offers the other protocol's actions
    if "protocol.cite" in changed and f"protocol.cite={json.dumps(protocol.get('cite'))}" not in overrides:
        inherited.append("protocol.templates.prompt=null")  # It says whether to cite.
    settings = replace(load_settings(None, [*inherited, *overrides]), model=name)
    if settings.protocol.kind == "direct":
        return replace(settings, retrieval=RetrievalSettings())
    if not _has_source(settings.retrieval):
        raise UserError(
            "There is nothing to search. Add retrieval.index=DIR or retrieval.address=URL, "
            "or protocol.kind=direct to answer without retrieval."
        )
    connection.require_for(settings.retrieval.address)
    if folder := settings.retrieval.index:  # a cluster's processes have another working directory
        settings = replace(settings, retrieval=replace(settings.retrieval, index=str(Path(folder).resolve())))
        check_index(settings.retrieval, [key for key in FIXED_BY_INDEX if f"retrieval.{key}" in changed])
    return settings


def standalone_settings(name: str, overrides: Sequence[str] = (), config: str | None = None) -> Settings:
    """Checked settings for `ask` and `serve`, which have no folder to build an index in."""
    settings = agent_settings(name, overrides, config)
    if settings.retrieval.corpus:
        raise UserError("Index the corpus once, with `deepcontrol index`, and give retrieval.index=DIR.")
    from deepcontrol.models import with_checked_model

    return with_checked_model(settings)


def open_retriever(settings: RetrievalSettings) -> BatchedRetriever:
    """An index is opened in this process. The `direct` protocol has no source, and never calls this one."""
    if settings.index:
        return client.open_local(Path(settings.index))
    return client.connect(settings.address or "none", encoder=settings.encoder)


def model_file(name: str, file: str) -> Path | None:
    """A file of a model's folder or of its repository on the hub, if it has one."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    if not hub.is_name(name):
        raise UserError(f"There is no folder {name}. {NAME_A_MODEL}")
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except errors.EntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise UserError(
            f"{name} is no folder, and the Hugging Face Hub did not give it ({str(error).splitlines()[0]}). "
            "Check the name and HF_TOKEN."
        ) from None


def _exported_protocol(name: str) -> dict[str, Any] | None:
    if (file := model_file(name, PROTOCOL_FILE)) is None:
        return None
    if not isinstance(protocol := MODEL.read(file.parent)["protocol"], dict):
        raise MODEL.damaged(file.parent, f"{PROTOCOL_FILE} holds no protocol")
    return UNSTATED | protocol


def _refuse_unasked_code(name: str, protocol: dict[str, Any], changed: set[str]) -> None:
    """A model may come from anyone, so the code that it names runs only if the user names it too."""
    if protocol["mcp"] and "protocol.mcp" not in changed:
        raise UserError(f"{name} was trained with the tools of an MCP server. Name it with protocol.mcp.")
    for key, names_code in (
        ("tools", protocol["tools"]),
        ("format", protocol["format"] not in ("native", "tags")),
    ):
        if names_code and f"protocol.{key}" not in changed:
            raise UserError(
                f"{name} was trained with code of its own. If you trust it, add "
                f"'protocol.{key}={json.dumps(protocol[key])}'."
            )


def _has_source(retrieval: RetrievalSettings) -> bool:
    return any(getattr(retrieval, source) for source in SOURCES)


def _overrides(section: str, values: dict[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _overrides(f"{section}.{name}", value)
        else:
            is_text = section == "protocol.templates" and value is not None
            yield f"{section}.{name}={value if is_text else json.dumps(value, ensure_ascii=False)}"
