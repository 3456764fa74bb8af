"""One self-contained HTML page about runs and evaluations."""

from deepcontrol.report.page import write_report

__all__ = ["write_report"]
