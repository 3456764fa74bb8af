"""The configs that come with DeepControl."""

from pathlib import Path

PACKAGE = Path(__file__).parent
# A wheel carries them inside the package; a checkout, beside it.
CONFIGS = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"


def find_config(name: str) -> Path:
    """A file, or else the shipped config of that name, such as `smoke`."""
    shipped = CONFIGS / f"{name.removeprefix('configs/').removesuffix('.yaml')}.yaml"
    return shipped if not Path(name).is_file() and shipped.is_file() else Path(name)
