"""What users call: the command line, and the same jobs from Python."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deepcontrol.api import load_agent, train
    from deepcontrol.evaluation.comparison import compare
    from deepcontrol.evaluation.run import evaluate
    from deepcontrol.fitting.run import fit
    from deepcontrol.report import write_report
    from deepcontrol.synthesis.run import make_questions

__all__ = ["compare", "evaluate", "fit", "load_agent", "make_questions", "train", "write_report"]
# Imported on first use, so that the command line starts quickly.
_MODULES = {
    "compare": "evaluation.comparison",
    "evaluate": "evaluation.run",
    "fit": "fitting.run",
    "load_agent": "api",
    "make_questions": "synthesis.run",
    "train": "api",
    "write_report": "report",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
