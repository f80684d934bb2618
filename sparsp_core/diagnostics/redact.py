"""Takes out of a text whatever could identify its user or machine: names, paths, addresses and keys."""

import contextlib
import getpass
import ipaddress
import os
import re
import socket
import sys
from collections.abc import Iterable
from pathlib import Path

_SECRET_VARIABLE = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_NAME_VARIABLES = ("USER", "LOGNAME", "USERNAME", "USERDOMAIN", "USERDNSDOMAIN", "COMPUTERNAME", "HOSTNAME")
_LEAST_SECRET = 8  # characters; a shorter value is a switch, such as TOKENIZERS_PARALLELISM=false
_PEM = re.compile(r"-----BEGIN .*?(?:-----END [^-]*-----|\Z)", re.DOTALL)
_KEY = re.compile(r"[A-Za-z0-9+/]{40,}={0,2}")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_URL = re.compile(r"\b[a-z][a-z0-9+]*://\S+", re.IGNORECASE)
_FRAME = re.compile(r'File "([^"\n]*)\.py"')
# Folders' names may have spaces and quotes in them, so a path goes on to the line's last separator, and then to the
# first punctuation. It is better to lose some words than to leave a part of a name.
_PATH = re.compile(
    r"(?:(?<![^\W_])[A-Za-z]:[\\/]|\\\\"  # a drive, or a share
    r"|(?<![\w)\]/])(?:~|\.\.?)?/(?=[^\s/])"
    r"|(?<![\w.-])[\w.-]+[\\/]+[^\s\\/]+[\\/])"  # a relative one, or one that follows a flag; not a unit such as GB/s
    r"""(?:[^\n]*[\\/])?(?:(?![.,:;] |["'](?!\w))[^\n])*"""
)
_ADDRESS = re.compile(r"(?<![\w.])(?:[0-9]{1,3}(?:\.[0-9]{1,3}){3}|[0-9a-fA-F]*(?::[0-9a-fA-F]*){2,7})(?!\w)")


def _own_names() -> set[str]:
    names = {os.environ.get(variable, "") for variable in _NAME_VARIABLES}
    names |= {host := socket.gethostname(), host.partition(".")[0]}
    with contextlib.suppress(OSError, KeyError, ImportError, RuntimeError):  # a container's user may have no name
        names |= {Path.home().name}
        names |= {getpass.getuser()}
    return names


def _module(frame: re.Match[str]) -> str:
    """A traceback's file as its module, such as torch.nn.functional, which says nothing of where that is installed."""
    file = Path(frame[1])
    roots = [root for root in map(Path, sys.path) if root.is_absolute() and root in file.parents]
    if not roots:
        return frame[0]
    return f'Module "{".".join(file.relative_to(max(roots, key=lambda root: len(root.parts))).parts)}"'


def _address(found: re.Match[str]) -> str:
    try:
        ipaddress.ip_address(found[0])
    except ValueError:
        return found[0]
    return "<address>"


def redact(text: str, names: Iterable[str] = ()) -> str:
    """`names` are taken out besides this user's and this machine's."""
    for variable, value in os.environ.items():
        if _SECRET_VARIABLE.search(variable) and len(value) >= _LEAST_SECRET:
            text = text.replace(value, "<key>")
    text = _PATH.sub("<path>", _URL.sub("<address>", _PEM.sub("<key>", _FRAME.sub(_module, text))))
    text = _ADDRESS.sub(_address, _UUID.sub("<id>", _KEY.sub("<key>", text)))
    words = "|".join(map(re.escape, sorted({*names, *_own_names()} - {""}, key=len, reverse=True)))
    return re.sub(rf"(?<![^\W_])(?:{words})(?![^\W_])(?:\.[a-z][\w-]*)*", "<name>", text, flags=re.IGNORECASE)
