"""Takes the names of users and hosts out of text that will be pasted in public."""

from __future__ import annotations

import contextlib
import getpass
import os
import platform
import re
from collections.abc import Iterable

from cudnn_guard.environment.redaction import redact

_HOMES = r"(?:/home\d*|/Users|[A-Za-z]:\\+Users)[/\\]+[^/\\\s:;,'\"]+"

# Default accounts and machines. They identify nobody, and replacing them would garble paths such as nvidia/cudnn/lib.
_ORDINARY = re.compile(
    r"root|user|admin|ubuntu|debian|linux|localhost|local|nvidia|cuda|cudnn|gpu|cpu|torch|pytorch|python|conda"
    r"|docker|app|dev|test|server|host|.|[\d.]+",
    re.IGNORECASE,
)


def anonymise(text: str) -> str:
    """`redact`, and also replace home folders with ~, this user's name with <user> and this host's with <host>."""
    text = redact(text)
    home = os.path.expanduser("~").rstrip("/\\")
    homes = _HOMES if home in ("", "~") else f"{re.escape(home)}(?![\\w.-])|{_HOMES}"
    text = re.sub(rf"(?<![\w.~/-])(?:{homes})", "~", text)
    text = re.sub(r"(?<=/home/)[^/\s:;,'\"]+", "<user>", text)  # on a mount, as in /nfs/home/ada
    host = platform.node()
    text = _replace(text, (host, host.partition(".")[0], os.environ.get("HOSTNAME", "")), "<host>")
    return _replace(text, _user_names(), "<user>")


def _user_names() -> list[str]:
    names = [os.environ.get(name, "") for name in ("USER", "LOGNAME", "USERNAME", "SUDO_USER")]
    with contextlib.suppress(KeyError, OSError, ImportError):  # a container's user may have no name
        names.append(getpass.getuser())
    return names


def _replace(text: str, names: Iterable[str], mark: str) -> str:
    for name in sorted(set(names), key=len, reverse=True):
        if name and not _ORDINARY.fullmatch(name):
            text = re.sub(rf"(?<![A-Za-z0-9<]){re.escape(name)}(?![A-Za-z0-9])", mark, text)
    return text
