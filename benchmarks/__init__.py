"""Side-by-side measurements: `python -m benchmarks.NAME [--quick] [--json]`."""

import os

# As the trainer's actors have it, and for the baselines too. torch reads it at its first allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
