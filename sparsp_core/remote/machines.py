"""The machines that the server's operator has listed, and what each of them offers just now."""

import concurrent.futures
import contextlib
import json
import os
import re
import secrets
import ssl
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparsp_core import limits
from sparsp_core.errors import InputError, MachineError
from sparsp_core.remote import tls, versions
from sparsp_core.remote.tls import TlsSocket, parse_address

VARIABLE = "SPARSP_MACHINES"
NAME = r"(?!(?:cpu|cuda|gpu|auto)(?![\w-]))[a-z][a-z0-9_-]{0,39}"
CALLER = secrets.token_hex(8)  # this process, which a machine lets replace its own earlier connection
_EXCLUDED_SECONDS = 600
_RECHECK_SECONDS = 0.25  # a machine that is back answers within it


@dataclass(frozen=True)
class Machine:
    name: str
    address: tuple[str, int]
    key_file: Path

    def dial(self, want: str, **values: Any) -> tuple[TlsSocket, dict[str, Any]]:
        """Opens a socket, asks for `want`, and returns the socket and the answer. Any failure is a MachineError."""
        with contextlib.ExitStack() as failed:
            try:
                sock = TlsSocket.dial(self.address, tls.context(self.key_file, serving=False))
                failed.callback(sock.close)
                sock.send_json(want=want, caller=CALLER, **values)
                answer = sock.recv_json()
            except InputError as error:
                raise MachineError(self.name, f"cannot be asked. {error}") from None
            except ssl.SSLCertVerificationError:
                raise MachineError(self.name, f"has another key. Copy its key file to {self.key_file}.") from None
            except OSError as error:
                cause = f"does not answer ({error.strerror or error})."
                raise MachineError(
                    self.name, f"{cause} Start serve there, and check its address and firewall."
                ) from None
            if refusal := answer.get("refusal"):
                raise MachineError(self.name, refusal)
            failed.pop_all()
        return sock, answer


@dataclass(frozen=True)
class Offer:
    """What a machine offers: each device's number, model and UUID. `instance` changes whenever `serve` restarts."""

    devices: list[tuple[int | None, str, str]]
    versions: dict[str, str]
    instance: str


def listed() -> dict[str, Machine]:
    """Returns the machines in the file that SPARSP_MACHINES names. It is read each time, so edits need no restart."""
    if not (named := os.environ.get(VARIABLE, "").strip().strip('"')):
        return {}
    path, form = Path(named).expanduser(), 'Write it as {"name": {"address": "HOST:PORT", "key_file": "FILE"}}.'
    try:
        entries = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{VARIABLE} names {path}, which cannot be read: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not JSON: {error}. {form} Write / for each \\ in a path.") from None
    except UnicodeError:
        raise InputError(f"{path} is not text in UTF-8. {form}") from None
    if not isinstance(entries, dict):
        raise InputError(f"{path} does not list machines. {form}")
    limits.at_most(f"The number of machines in {path}", len(entries), limits.MACHINES, "List fewer.")
    machines = {}
    for typed, entry in entries.items():
        if not re.fullmatch(NAME, name := typed.strip().lower()) or name in machines:
            raise InputError(f"{path} has the name {typed!r}. Give each machine its own, such as attic or pc-2.")
        if not isinstance(entry, dict) or not all(isinstance(entry.get(key), str) for key in ("address", "key_file")):
            raise InputError(f"In {path}, {typed} lacks its address or key_file. {form}")
        address = parse_address(entry["address"], f"In {path}, the address of {typed}")
        machines[name] = Machine(name, address, path.parent / Path(entry["key_file"].strip()).expanduser())
    return machines


def _ask(machine: Machine, ours: Mapping[str, str]) -> Offer | MachineError:
    try:
        sock, answer = machine.dial("offer")
    except MachineError as error:
        return error
    sock.close()
    if unlike := versions.differences(ours, answer["versions"], decisive=True):
        return MachineError(machine.name, f"has {unlike}, which could change the video. Update both to the same.")
    return Offer(answer["devices"], answer["versions"], answer["instance"])


class Discovery:
    """Asks machines for their offers in parallel. A run that can do without one that has failed hardly waits for it."""

    def __init__(self) -> None:
        self._asker = concurrent.futures.ThreadPoolExecutor(limits.MACHINES, "sparsp-ask")
        self._asking: dict[Machine, concurrent.futures.Future[Offer | MachineError]] = {}
        self._latest: dict[Machine, Offer | MachineError] = {}
        self._excluded: dict[str, tuple[str, float, str]] = {}

    def exclude(self, name: str, cause: str) -> None:
        """Keeps a machine that failed out of `auto` for a while, or until its `serve` restarts."""
        for machine, found in self._latest.items():
            if machine.name == name and isinstance(found, Offer):
                self._excluded[name] = found.instance, time.monotonic() + _EXCLUDED_SECONDS, cause

    def _settle(self, machine: Machine, found: Offer | MachineError, needed: bool) -> Offer | MachineError:
        self._latest[machine] = found
        instance, until, cause = self._excluded.get(machine.name, ("", 0, ""))
        if not needed and isinstance(found, Offer) and found.instance == instance and time.monotonic() < until:
            return MachineError(machine.name, f"failed a moment ago, and rests until serve is started anew. {cause}")
        return found

    def offers(
        self, machines: Iterable[Machine], ours: Mapping[str, str], *, needed: bool
    ) -> dict[str, Offer | MachineError]:
        patience: dict[Machine, float | None] = {}
        for machine in machines:
            under_way = machine in self._asking and not self._asking[machine].done()
            if needed or not under_way:
                self._asking[machine] = self._asker.submit(_ask, machine, ours)
            failed = not needed and isinstance(self._latest.get(machine), MachineError)
            patience[machine] = _RECHECK_SECONDS * (not under_way) if failed else None
        found = {}
        for machine, seconds in patience.items():
            done = concurrent.futures.wait([self._asking[machine]], seconds).done
            found[machine.name] = self._settle(machine, done.pop().result() if done else self._latest[machine], needed)
        return found


discovery = Discovery()
