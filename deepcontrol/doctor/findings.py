"""The result of one check, in words that are safe to publish."""

import getpass
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from deepcontrol.console import printable

Status = Literal["pass", "warn", "fail", "skip"]
ERROR_CHARACTERS = 1500  # from the end of an error, where a traceback has its cause
SECRET_NAME = re.compile(r"TOKEN|KEY|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
SHORTEST_SECRET = 6  # Shorter values are switches, as in TOKENIZERS_PARALLELISM=false.


@dataclass
class Finding:
    check: str
    status: Status
    detail: str
    fix: str | None = None

    def __post_init__(self) -> None:
        self.detail, self.fix = redact(self.detail), self.fix and redact(self.fix)

    def __str__(self) -> str:
        text = f"{self.detail}\nFix: {self.fix}" if self.fix else self.detail
        return f"{self.status.upper():<6}{self.check:<19}" + text.replace("\n", "\n" + " " * 25)


def verdict(check: str, detail: str, fix: str | None, otherwise: Status = "fail") -> Finding:
    """A check passes if there is nothing to fix."""
    return Finding(check, otherwise if fix else "pass", detail, fix)


def failure(check: str, error: Exception, fix: str) -> Finding:
    text = redact(re.sub(r"\x1b\[[\d;]*m", "", str(error)))  # before the cut, which could halve a secret
    return Finding(check, "fail", f"{type(error).__name__}: {text[-ERROR_CHARACTERS:].strip()}", fix)


def redact(text: str) -> str:
    """Removes the environment's secrets, a URL's password and query, home folders and the user's name."""
    secrets = [value for name, value in os.environ.items() if SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, "<secret>")
    text = re.sub(r"\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/\s]+(?=@)|(?<=Bearer )\S+", "<secret>", text)
    text = re.sub(r"(://[^\s?]+)\?\S+", r"\1", text)
    if (home := str(Path.home())) != "/":
        text = re.sub(rf"{re.escape(home)}\b", "~", text)
    text = re.sub(r"/(home|Users)/[\w.-]+", "~", text)  # Other machines have other users.
    with suppress(OSError, KeyError):  # A container's user may have no name.
        text = re.sub(rf"(?<![A-Za-z0-9<]){re.escape(getpass.getuser())}(?![A-Za-z0-9])", "<user>", text)
    return printable(text)
