"""Writes the page, and never over a file that is not one of our reports."""

import os
import re
from pathlib import Path

from deepcontrol_core.errors import UserError
from deepcontrol_core.files import replace_text
from deepcontrol_core.folders import require_durable

# A report names its generator. The first release's reports are known by their title and their style sheet.
REPORT_HEAD = re.compile(
    r'\s*<!doctype html>\s*<html lang="en">\s*<head>\s*(?:<(?:meta|link) [^>]*>\s*)*?'
    r'(?:<meta name="generator" content="DeepControl report">'
    r"|<title>[^<]* · DeepControl</title>\s*<style>:root \{\s*--ink: #1c2430; --soft: #66707e;)"
)
HEAD_BYTES = 65_536


def require_replaceable(out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"{out} is no name for a page. Give --out a file that ends in .html.")
    require_durable(out)
    if os.path.lexists(out) and not _is_report_or_empty(out):
        raise UserError(f"{out} is not a DeepControl report, so it is left as it is. Give another --out.")


def save_page(out: Path, page: str) -> None:
    require_replaceable(out)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        replace_text(out, page.encode(errors="replace").decode())
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Give another --out.") from None


def _is_report_or_empty(file: Path) -> bool:
    if not file.is_file():
        return False
    try:
        with file.open("rb") as opened:
            head = opened.read(HEAD_BYTES)
    except OSError:
        return False
    return not head or bool(REPORT_HEAD.match(head.decode(errors="replace")))
