"""The file that `doctor --full` writes for a bug report, without the names, paths, addresses and keys in it."""

import contextlib
import getpass
import ipaddress
import logging
import os
import re
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from sparsp_core.errors import InputError
from sparsp_core.remote import machines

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
    """Replaces a traceback's file with its module, such as torch.nn.functional, which hides where it is installed."""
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
    """Removes keys, paths, addresses and names from a text: this user's, this machine's and those in `names`."""
    for variable, value in os.environ.items():
        if _SECRET_VARIABLE.search(variable) and len(value) >= _LEAST_SECRET:
            text = text.replace(value, "<key>")
    text = _PATH.sub("<path>", _URL.sub("<address>", _PEM.sub("<key>", _FRAME.sub(_module, text))))
    text = _ADDRESS.sub(_address, _UUID.sub("<id>", _KEY.sub("<key>", text)))
    words = "|".join(map(re.escape, sorted({*names, *_own_names()} - {""}, key=len, reverse=True)))
    return re.sub(rf"(?<![^\W_])(?:{words})(?![^\W_])(?:\.[a-z][\w-]*)*", "<name>", text, flags=re.IGNORECASE)


class _Warnings(logging.Handler):
    def __init__(self, write: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._write = write

    def emit(self, record: logging.LogRecord) -> None:
        self._write("\n".join(f"    log: {line}" for line in self.format(record).splitlines()))


def _other_machines() -> list[str]:
    with contextlib.suppress(InputError):
        return [word for machine in machines.listed().values() for word in (machine.name, machine.address[0])]
    return []


@contextlib.contextmanager
def report_file(path: Path) -> Iterator[Callable[[str], None]]:
    """Yields a function that adds a line to the file, which also gets log warnings and any error that ends the block.

    Each line is redacted and on disk at once, so that a crash leaves a file that tells how far the checks came.
    """
    names = _other_machines()
    with path.open("w", encoding="utf-8", errors="replace") as file:

        def write(text: str) -> None:
            print(redact(text, names), file=file, flush=True)

        logging.getLogger().addHandler(warnings := _Warnings(write))
        try:
            yield write
        except BaseException as error:
            logging.error("The doctor did not finish: %r", error, exc_info=not isinstance(error, InputError))
            raise
        finally:
            logging.getLogger().removeHandler(warnings)
