"""Keeps botocore from loading AWS's Common Runtime in a command that has no use for it.

That library adds a tenth to the time of `muster status`, and Muster needs it only for credentials from `aws login`.
"""

from __future__ import annotations

import os
import sys

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}


def hide_unless_needed() -> None:
    """Call this before botocore is imported. A program that uses the Python API may need the library, and keeps it."""
    if "muster.__main__" in sys.modules and not any(map(_names_a_login_session, _FILES)):
        sys.modules.setdefault("awscrt", None)  # type: ignore[arg-type]


def _names_a_login_session(variable: str) -> bool:
    path = os.path.expanduser(os.path.expandvars(os.environ.get(variable, _FILES[variable])))
    try:
        with open(path, "rb") as file:
            return b"login_session" in file.read().lower()
    except OSError:
        return False
