"""Question files on the Hugging Face Hub, by the path of one file or by a data set's name and split."""

import re
from collections import defaultdict
from pathlib import Path, PurePosixPath

from deepcontrol_core.errors import UserError
from deepcontrol_core.tables import SUFFIXES
from deepcontrol_core.tables.files import inner_name

LISTING_SECONDS = 30  # Downloads have the deadlines of the Hub's own client.

_REPOSITORY = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w.-]+))?"
_FILE = re.compile(rf"hf://?datasets/{_REPOSITORY}/(?P<file>.+)")  # `Path` drops one of the two slashes
_NAME = re.compile(rf"{_REPOSITORY}(?::(?P<split>[\w./-]+))?")
_SPLITS = r"train|validation|valid|val|dev|test"
_SHARD = re.compile(r"[-_]\d+(-of-\d+(-\w+)?)?$")


def is_name(source: str) -> bool:
    """Anything that could be a mistyped local path is taken for one, and never sent to the Hub."""
    if source.startswith("hf:/"):
        return True
    path = Path(source)
    return bool(_NAME.fullmatch(source)) and not (_is_table(source) or Path(path.parts[0]).exists())


def fetch(source: str) -> tuple[str, list[Path]]:
    """A short name for the data, and its files in the Hub's local cache."""
    match = _FILE.fullmatch(source) or _NAME.fullmatch(source)
    if match is None:
        raise UserError(f"{source}: write hf://datasets/OWNER/NAME/path/to/file, or OWNER/NAME:split.")
    import huggingface_hub

    repository, revision = match["repository"], match["revision"]
    try:
        if match.re is _FILE:
            files = [match["file"]]
        else:
            info = huggingface_hub.dataset_info(repository, revision=revision, timeout=LISTING_SECONDS)
            files = _choose(source, [file.rfilename for file in info.siblings or ()], match["split"] or "")
        paths = [
            Path(huggingface_hub.hf_hub_download(repository, file, repo_type="dataset", revision=revision))
            for file in files
        ]
    except UserError:
        raise
    except Exception as error:  # the Hub's client passes on those of its HTTP library, which varies
        raise UserError(
            f"{source} is no local file, and the Hugging Face Hub did not give it "
            f"({' '.join(str(error).split())[:200]}). Check the name, the network and HF_TOKEN; "
            "offline, only hf://datasets/... paths that were fetched before are read."
        ) from None
    return _short_name(repository, files[0]), paths


def _is_table(file: str) -> bool:
    return inner_name(Path(file)).suffix.lower() in SUFFIXES


def _split_of(file: str) -> str:
    """`data/train-00000-of-00002.parquet` is `train`, and `nq/dev.jsonl` is `nq/dev`."""
    path = PurePosixPath(inner_name(Path(file)))
    parts = [*path.parent.parts, _SHARD.sub("", path.stem)]
    return "/".join(part for part in parts if part != "data" and not part.isdigit()) or "train"


def _choose(source: str, files: list[str], wanted: str) -> list[str]:
    splits = defaultdict(list)
    for file in sorted(files):
        if _is_table(file) and not Path(file).name.startswith((".", "dataset_info")):
            splits[_split_of(file)].append(file)
    matches = [wanted] if wanted in splits else [s for s in splits if not wanted or s.endswith(f"/{wanted}")]
    if len(matches) != 1:
        choices = ", ".join(matches or splits) or "none, as it has no JSON, CSV or Parquet file"
        raise UserError(f"{source}: name one split after a colon. The choices are: {choices}.")
    chosen = splits[matches[0]]
    # A split that is published in two formats is read once.
    return [file for file in chosen if Path(file).suffix == Path(chosen[0]).suffix]


def _short_name(repository: str, file: str) -> str:
    """`nq/train.jsonl` is `nq`: were it `train`, every data set would have the same name."""
    parts = _split_of(file).split("/")
    named = [part for part in parts if not re.fullmatch(rf"{_SPLITS}|default|plain_text", part)]
    return named[-1] if named else repository.split("/")[1]
