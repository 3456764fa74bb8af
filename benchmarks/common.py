"""What the benchmarks of control share, without importing torch."""

from pathlib import Path

from deepcontrol.shipped import find_config
from deepcontrol_core.config import load_settings

FOLDER = Path("runs/learning")  # the generated world, its warm starts and the finished runs
PAPER = load_settings(find_config("paper-3b")).control
