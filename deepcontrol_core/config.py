"""Settings from a YAML file and `key=value` overrides."""

import dataclasses
import difflib
import json
from collections.abc import Hashable, Iterator, Sequence
from datetime import date
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import yaml
from pydantic import TypeAdapter, ValidationError

from deepcontrol_core.errors import UserError
from deepcontrol_core.protocol import ACTIONS
from deepcontrol_core.settings import SCHEDULED, LearnerSettings, Settings

ADAPTER = TypeAdapter(Settings)
LORA_RATES = {"learner.lr": 1e-5, "learner.critic_lr": 1e-4}
MAPPINGS = ("protocol.template_arguments", "learner.schedules")  # An override may set one key of these.
# How runs of release 0.1.0 went by default, where that differs from now. Its configs lack some of these.
FIRST_DEFAULTS = {
    "data.hold_out": 0.0,
    "protocol.kind": "tree",
    "protocol.format": "tags",
    "reward.score": "f1",
    "control.bridges": False,
    "control.expand_gold_above": None,
    "learner.imitation": 0.0,
    "control.stop_below": 0.2,
    "control.continue_above": 0.25,
    "control.max_interventions": 1,
}
TEMPLATE_FIELDS = {
    "prompt": "question",
    "results": "items",
    "information": "items",
    "node": "id",
    "passage": "text",
    "expand": "ids",
    "answer": "text",
}


def walk(section: Any = Settings, prefix: str = "") -> Iterator[tuple[str, Any, dataclasses.Field]]:
    """Every setting's dotted key, type and field."""
    hints = get_type_hints(section)
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(hints[field.name]):
            yield from walk(hints[field.name], f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, hints[field.name], field


TYPES = {key: hint for key, hint, _ in walk()}


def load_settings(path: Path | None = None, overrides: Sequence[str] = ()) -> Settings:
    return _validated(_read(path) if path else {}, path, listed(overrides))


def listed(given: str | Path | Sequence[str | Path]) -> list[str]:
    """Paths or overrides from Python, where one alone must not be read letter by letter."""
    return [str(item) for item in ([given] if isinstance(given, str | Path) else given)]


def _validated(values: dict[str, Any], path: Path | None, overrides: Sequence[str] = ()) -> Settings:
    origins = dict.fromkeys(values, str(path))
    if overrides:  # A default that the file only repeats must follow the overrides too.
        values = values | dict.fromkeys(_at_derived_default(values))
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"Override {override!r} has no value. Write key=value, as in train.steps=10.")
        is_text = key.startswith("protocol.templates.") and text != "null"
        values[key] = text if is_text else _parse(text, f"Override {key}")
        origins[key] = "The command line"

    values |= {key: default for key, default in _derived_defaults(values).items() if values.get(key) is None}
    for mapping in MAPPINGS:
        for key in [key for key in values if key.startswith(f"{mapping}.")]:
            if isinstance(others := values.get(mapping, {}), dict):
                values[mapping] = others | {key.removeprefix(f"{mapping}."): values.pop(key)}
                origins.setdefault(mapping, origins[key])
    nested: dict[str, Any] = {}
    for key, value in values.items():
        if key not in TYPES:
            raise UserError(f"{origins[key]}: {_unknown(key)}")
        is_switch = TYPES[key] in (bool, bool | None)
        if isinstance(value, bool) and not is_switch:  # pydantic would read `yes` as 1
            raise UserError(f"{origins[key]}: {key} is {value}, but it is not a switch.")
        *sections, name = key.split(".")
        place = nested
        for section in sections:
            place = place.setdefault(section, {})
        is_list = get_origin(TYPES[key]) is tuple
        place[name] = [value] if is_list and not isinstance(value, list | tuple) else value
    try:
        settings = ADAPTER.validate_python(nested)
    except ValidationError as invalid:
        lines = []
        for error in invalid.errors():
            key = ".".join(part for part in error["loc"] if isinstance(part, str))
            origin = next(origins[k] for k in (key, *MAPPINGS) if k in origins and key.startswith(k))
            lines.append(f"{origin}: {key} is {error['input']!r}. {error['msg']}.")
        raise UserError("\n".join(lines)) from None
    if conflicts := list(_conflicts(settings)):
        raise UserError("\n".join(f"{path or 'Settings'}: {conflict}" for conflict in conflicts))
    return settings


def _derived_defaults(values: dict[str, Any]) -> dict[str, Any]:
    plain = {key: getattr(LearnerSettings, key.removeprefix("learner.")) for key in LORA_RATES}
    by_utility = values.get("control.stop_gold_above", 0) is None  # Utility alone must then decide.
    return (LORA_RATES if values.get("learner.lora") else plain) | {
        "control.stop_below": 0.2 if by_utility else None
    }


def _at_derived_default(values: dict[str, Any]) -> list[str]:
    return [key for key, default in _derived_defaults(values).items() if values.get(key) == default]


def to_yaml(settings: Settings, for_editing: bool = False) -> str:
    """A config `for_editing` leaves derived defaults null, so that they follow what is changed in it."""
    content = ADAPTER.dump_python(settings, mode="json")
    for key in _at_derived_default(_as_values(settings)) if for_editing else ():
        section, name = key.split(".")
        content[section][name] = None
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def from_yaml(text: str, path: Path | None = None) -> Settings:
    """The inverse of `to_yaml`, of this release or an earlier one."""
    return _validated(FIRST_DEFAULTS | _values(text, path), path)


def as_started(settings: Settings, stored: Settings) -> Settings:
    """The settings to resume with: a default that came after a run began is not forced on it."""
    values, earlier, defaults = (_as_values(each) for each in (settings, stored, Settings()))
    kept = {k: old for k, old in FIRST_DEFAULTS.items() if earlier[k] == old and values[k] == defaults[k]}
    return _validated(values | kept, None)


def reference() -> str:
    """Every setting, as the Markdown of docs/settings.md."""
    lines = [
        "# Settings\n",
        "Set them in a YAML file, or as `key=value` after the config on the command line. A list is written",
        "`key=[a,b]`. Paths are relative to the working directory. `deepcontrol settings` prints this page,",
        "and `deepcontrol settings CONFIG` a config in full.",
    ]
    for section, members in groupby(walk(), lambda setting: setting[0].rpartition(".")[0]):
        lines += [f"\n## {section or 'General'}\n", "| Setting | Default | Meaning |", "|---|---|---|"]
        for key, hint, field in members:
            meaning = field.metadata["description"]
            if get_origin(hint) is Literal:
                meaning += f" One of: {', '.join(get_args(hint))}."
            if (least := field.metadata.get("ge", 0)) > 1:
                meaning += f" At least {least}."
            if (most := field.metadata.get("le", 0)) > 1:
                meaning += f" At most {most}."
            lines.append(
                f"| `{key}` | `{json.dumps({} if key in MAPPINGS else field.default)}` | {meaning} |"
            )
    return "\n".join(lines) + "\n"


def differences(first: Settings, second: Settings) -> dict[str, tuple[Any, Any]]:
    a, b = _as_values(first), _as_values(second)
    return {key: (a[key], b[key]) for key in a if a[key] != b[key]}


def _as_values(settings: Settings) -> dict[str, Any]:
    return dict(_flatten(dataclasses.asdict(settings)))


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would silently drop the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} stands twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# No setting is a date object.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not valid YAML: {error}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        return _values(path.read_bytes(), path)
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}.") from None


def _values(text: str | bytes, path: Path | None) -> dict[str, Any]:
    content = _parse(text, str(path)) or {}
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold settings by name, such as `model: NAME`.")
    return dict(_flatten(content))


def _flatten(values: dict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and key not in TYPES:
            yield from _flatten(value, f"{key}.")
        elif value is not None or not _members(key):  # a section with every line commented out is fine
            yield key, value


def _members(section: str) -> list[str]:
    return [key for key in TYPES if key.startswith(f"{section}.")]


def _unknown(key: str) -> str:
    if members := _members(key):
        return f"{key} is a section. Set one of {', '.join(members)}."
    misplaced = [known for known in TYPES if known.rpartition(".")[2] == key.rpartition(".")[2].lower()]
    close = difflib.get_close_matches(key.lower(), misplaced or TYPES, n=1, cutoff=0 if misplaced else 0.5)
    hint = f"Did you mean {close[0]}?" if close else "`deepcontrol settings` lists them all."
    return f"there is no setting {key}. {hint}"


def _conflicts(settings: Settings) -> Iterator[str]:
    control, retrieval, data = settings.control, settings.retrieval, settings.data
    if not all(0 <= p <= 1 for p in control.schedule):
        yield "control.schedule holds probabilities, so each must be from 0 to 1."
    if control.gain_ceiling <= control.gain_floor:
        yield "control.gain_ceiling must be above control.gain_floor."
    if control.extent and control.stop_below is None and control.stop_gold_above is None:
        yield "Set control.stop_gold_above or control.stop_below, or every search would be stopped."
    yield from _learner_conflicts(settings)
    if settings.learner.lora and settings.learner.offload:
        yield "learner.offload is for full training: LoRA's optimiser is small. Turn one of them off."
    if settings.rollout.colocate and settings.rollout.tensor_parallel > 1:
        yield "A tensor-parallel engine needs GPUs of its own. Set rollout.colocate=false."
    sources = [name for name in ("address", "index", "corpus") if getattr(retrieval, name)]
    if len(sources) > 1:
        yield f"retrieval has both {sources[0]} and {sources[1]}. Clear one, with null or []."
    if data.world and (data.train or data.validation or retrieval.corpus):
        yield "data.world brings its own questions and corpus. Set data.world=0 to use your files."
    if 0 < data.world < 10:
        yield "data.world must be at least 10, so that some people can be held out."
    if "@" in (storage := settings.train.storage or "") and "://" in storage:
        yield "train.storage is saved with the run, so it must hold no keys. Set them in the environment."
    if "://" in (address := retrieval.address or "") and not set("@?").isdisjoint(address):
        yield (
            "retrieval.address is saved with the run, so it must hold no password or query. "
            "Set DEEPCONTROL_RETRIEVAL_TOKEN in the environment."
        )
    yield from _model_conflicts(settings)
    if settings.protocol.cite and settings.protocol.kind not in ("evidence", "tree"):
        yield f"protocol.kind={settings.protocol.kind} shows no ids to cite. Set protocol.cite=false."
    try:
        date.fromisoformat(settings.protocol.date)
    except ValueError:
        yield "protocol.date must be a date, such as 2027-01-31."
    kind, prompt = settings.protocol.kind, settings.protocol.templates.prompt
    if prompt and kind == "rag" and "{information}" not in prompt:
        yield "protocol.templates.prompt must contain {information}, where the passages go."
    for action in ("search", "expand"):
        if prompt and f"<{action}>" in prompt and action not in ACTIONS[kind]:
            yield f"protocol.templates.prompt offers <{action}>, which protocol.kind={kind} does not have."
    for name, required in TEMPLATE_FIELDS.items():
        template = getattr(settings.protocol.templates, name)
        if template is not None and f"{{{required}}}" not in template:
            yield f"protocol.templates.{name} must contain {{{required}}}."


def _model_conflicts(settings: Settings) -> Iterator[str]:
    """Checks the judge, the teacher and the MCP servers."""
    reward, warm_start = settings.reward, settings.warm_start
    for key, model, endpoint in (
        ("reward.judge", reward.judge, reward.judge_endpoint),
        ("warm_start.teacher", warm_start.teacher, warm_start.teacher_endpoint),
    ):
        if endpoint and not model:
            yield f"{key}_endpoint needs {key}, the name of the model that it serves."
        if endpoint and not set("@?").isdisjoint(endpoint):
            yield (
                f"{key}_endpoint is saved with the run, so it must hold no password or query. "
                f"Set DEEPCONTROL_{key.partition('.')[2].upper()}_KEY in the environment."
            )
    if reward.judge and reward.function:
        yield "reward.function replaces the whole reward, so reward.judge would not be asked. Clear one."
    if warm_start.teacher and not warm_start.episodes:
        yield "warm_start.teacher plays the warm start's episodes. Set warm_start.episodes above 0."
    urls = [server for server in settings.protocol.mcp if server.startswith(("http://", "https://"))]
    if not set("@?").isdisjoint("".join(urls)):
        yield (
            "protocol.mcp is saved with the run, so a URL must hold no password or query. "
            "Set DEEPCONTROL_MCP_KEY_1 in the environment for the first server, and so on."
        )


def _learner_conflicts(settings: Settings) -> Iterator[str]:
    s = settings.learner
    if s.algorithm == "grpo" and settings.train.samples < 2:
        yield "GRPO compares episodes of one question. Set train.samples to 2 or more."
    if s.algorithm == "grpo" and s.advantage == "gae":
        yield "learner.advantage=gae needs a critic. Set learner.algorithm=ppo."
    if s.algorithm == "ppo" and s.advantage in ("grpo", "dr_grpo"):
        yield f"learner.advantage={s.advantage} has no use for a critic. Set learner.algorithm=grpo."
    if s.algorithm == "ppo" and settings.train.refill:
        yield "train.refill replaces groups with equal rewards, from which PPO still learns. Set it to 0."
    for name, points in s.schedules.items():
        key, shares = f"learner.schedules.{name}", [share for share, _ in points]
        if name not in SCHEDULED:
            yield f"{key} cannot be scheduled. Choose from {', '.join(SCHEDULED)}."
        elif not getattr(s, name):
            yield f"{key} multiplies learner.{name}, so set that above 0."
        if len(shares) < 2 or shares[0] != 0 or shares[-1] > 1 or shares != sorted(shares):
            yield f"{key} needs two or more points, whose shares of the run rise from 0 to at most 1."
        if any(factor < 0 for _, factor in points):
            yield f"{key} has a negative factor. Each must be 0 or more."
