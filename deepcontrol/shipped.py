"""The configs that come with DeepControl."""

from pathlib import Path

from deepcontrol_core.errors import UserError

PACKAGE = Path(__file__).parent
# A wheel carries them inside the package; a checkout, beside it.
CONFIGS = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"


def find_config(name: str) -> Path:
    """A file, or else the shipped config of that name, such as `smoke`."""
    if Path(name).exists() and not Path(name).is_dir():
        return Path(name)
    shipped = CONFIGS / f"{name.removeprefix('configs/').removesuffix('.yaml')}.yaml"
    if not shipped.is_file():
        names = ", ".join(sorted(file.stem for file in CONFIGS.glob("*.yaml")))
        raise UserError(f"There is no config {name}. Name a YAML file, or one of {names}.")
    return shipped
