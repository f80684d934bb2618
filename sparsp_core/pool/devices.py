"""Parses a `devices` input, and finds the cards of this machine and of the others."""

import collections
import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sparsp_core import disk_cache, limits
from sparsp_core.errors import InputError, MachineError
from sparsp_core.pool import nvml
from sparsp_core.remote import machines, versions
from sparsp_core.remote.machines import NAME, VARIABLE, Machine

_ENTRY = re.compile(rf"cpu|(?:(?:cuda|gpu):?)?([0-9]{{1,3}})|({NAME}):([0-9]{{1,2}})")
_LISTING = """
import json, torch
count = torch.cuda.device_count() if torch.cuda.is_available() else 0
cards = [torch.cuda.get_device_properties(i) for i in range(count)]
peers = [[j for j in range(count) if i != j and torch.cuda.can_device_access_peer(i, j)] for i in range(count)]
print(json.dumps([[i, card.name, str(card.uuid), peers[i], [card.major, card.minor]] for i, card in enumerate(cards)]))
"""


class RemoteEntry(NamedTuple):
    """A device of another machine: that machine's name, and a position in what it offers."""

    machine: str
    position: int


Entry = int | RemoteEntry | None


@dataclass(frozen=True)
class Device:
    """A card or a CPU on which a worker runs. `index` is a card's number in nvidia-smi, or None for the CPU.

    It has direct access to the cards in `peers`. One on another `machine` has a `position` in that machine's offer.
    `capability` is CUDA's, where it is known.
    """

    index: int | None = None
    model: str = ""
    uuid: str = ""
    peers: tuple[int, ...] = ()
    machine: Machine | None = None
    position: int = field(default=0, compare=False)
    capability: tuple[int, ...] = field(default=(), compare=False)

    @property
    def place(self) -> str:
        """The name of the device's machine, which is empty for ComfyUI's own."""
        return self.machine.name if self.machine else ""

    @property
    def name(self) -> str:
        if self.machine:
            return f"{self.place}:{self.position}"
        return "cpu" if self.index is None else f"cuda:{self.index}"

    def environment(self) -> dict[str, str]:
        """Returns the environment variables for a worker, which sees its own card and no other."""
        visible = "-1" if self.index is None else str(self.index)  # Windows drops a variable that is empty
        usual = {"THP_MEM_ALLOC_ENABLE": "1"}  # large tensors in RAM get huge pages, where Linux allows it
        return {**usual, **os.environ, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": visible}


def parse(text: str) -> tuple[Entry, ...]:
    """Parses `devices` into card numbers, None for the CPU, and other machines' devices. Empty for `auto`."""
    limits.at_most("The length of devices", len(text), 1000, "List each device once.")
    text = re.sub(r"(?<![\w-])(cuda|gpu)\s+(?=[0-9])", r"\1:", re.sub(r"\s*:\s*", ":", text.lower()))
    entries = re.findall(r"[^\s,;+\[\]()\"'\uff0c]+", text)
    if entries in ([], ["auto"]):
        return ()
    found: list[Entry] = []
    for entry in entries:
        if not (match := _ENTRY.fullmatch(entry)):
            raise InputError(
                f"devices has the entry {entry!r}. Write auto, or a list such as 0,1 or cpu,cpu. A device of another "
                f"machine is written as name:0, with a name that {VARIABLE} lists and never an address."
            )
        found.append(RemoteEntry(match[2], int(match[3])) if match[2] else int(match[1]) if match[1] else None)
    counts = collections.Counter(entry.machine if isinstance(entry, RemoteEntry) else "" for entry in found)
    limits.at_most("The number of devices on one machine", max(counts.values()), limits.WORKERS, "List fewer.")
    return tuple(found)


def own(entries: Sequence[Entry]) -> list[int | None]:
    return [entry for entry in entries if not isinstance(entry, RemoteEntry)]


def python() -> list[str]:
    """Returns the command that starts this interpreter, as isolated as it was started."""
    return [sys.executable, *(["-I"] if sys.flags.isolated else ["-s"] if sys.flags.no_user_site else [])]


def _ask_torch(mask: str | None) -> Any:
    """Lists the cards with torch in a fresh process, since this one may be shown only one card."""
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if mask is None else {"CUDA_VISIBLE_DEVICES": mask}
    done = subprocess.run([*python(), "-c", _LISTING], env=environment, capture_output=True, timeout=300, check=False)
    if done.returncode:
        raise RuntimeError(f"Could not list the GPUs: {done.stderr.decode(errors='replace')[-500:]}")
    return json.loads(done.stdout.splitlines()[-1])


@functools.cache
def list_cards(mask: str | None) -> tuple[Device, ...]:
    """Returns all cards, or those that a mask lets through. Only CUDA can read a mask, which costs a torch import."""
    listed = nvml.cards()
    if mask is not None or not listed:
        key = f"cards {mask} {os.environ.get('CUDA_DEVICE_ORDER')} {listed}"
        listed = (listed and disk_cache.load(key)) or _ask_torch(mask)
        disk_cache.store(key, listed)
    return tuple(
        Device(index, model, uuid, tuple(peers), capability=tuple(capability))
        for index, model, uuid, peers, capability in listed
    )


def _runs_on(architecture: str, capability: tuple[int, ...]) -> bool:
    """Whether code that was built for this architecture runs on a card of this compute capability.

    A binary (sm) runs on later cards of its generation, and PTX (compute) on all later cards. With the suffix a, either
    runs on one kind of card only, and with f only in its generation.
    """
    if not (found := re.fullmatch(r"(sm|compute)_([0-9]+)([0-9])([af]?)", architecture)):
        return True  # ROCm's, or a form that is not known: the worker will find out
    built = int(found[2]), int(found[3])
    if found[4] == "a":
        return built == capability
    return built <= capability and (built[0] == capability[0] or (found[1], found[4]) == ("compute", ""))


def _why_unsupported(card: Device) -> str | None:
    """Returns why this PyTorch cannot run on a card, or None if it can or nothing is known."""
    import torch

    built = torch.cuda.get_arch_list() if card.capability else []
    if not built or any(_runs_on(architecture, card.capability) for architecture in built):
        return None
    capability = ".".join(map(str, card.capability))
    return f"has compute capability {capability}, and this PyTorch is built only for {', '.join(built)}"


def _visible(mask: str | None) -> list[Device]:
    """Returns the cards that a mask lets through, with their numbers in nvidia-smi."""
    cards = list_cards(None)
    allowed = {card.uuid for card in list_cards(mask)} if cards else set()
    return [card for card in cards if card.uuid in allowed]


def left_out(mask: str | None) -> list[str]:
    """Returns notes on the cards that `auto` cannot take. `mask` is the user's own CUDA_VISIBLE_DEVICES, if any."""
    visible = _visible(mask)
    notes = [f"{c.name} ({c.model}) is left out, because it {why}." for c in visible if (why := _why_unsupported(c))]
    if hidden := ", ".join(c.name for c in list_cards(None) if c not in visible and not _why_unsupported(c)):
        fix = "If you set neither, close ComfyUI and start it anew, or start it with --cuda-device all."
        notes.append(f"CUDA_VISIBLE_DEVICES or --cuda-device ({mask}) hides {hidden}. {fix}")
    return notes


def resolve(wanted: Sequence[int | None], mask: str | None) -> tuple[Device, ...]:
    """Returns this machine's devices for parsed entries. `mask` is the user's own CUDA_VISIBLE_DEVICES, if any."""
    if wanted and all(index is None for index in wanted):
        return (Device(),) * len(wanted)
    cards = list_cards(None)
    usable = {card.index: card for card in _visible(mask) if not _why_unsupported(card)}
    for index in wanted:
        if index is not None and index not in usable:
            have = ", ".join(f"{card.name} ({card.model})" for card in usable.values()) or "no GPU"
            hidden = f"is hidden by CUDA_VISIBLE_DEVICES or --cuda-device ({mask})"
            why = (_why_unsupported(cards[index]) or hidden) if index < len(cards) else "does not exist"
            raise InputError(f"devices names cuda:{index}, which {why}. This ComfyUI has {have}. Set devices to auto.")
    if not wanted:
        return tuple(usable.values())[: limits.WORKERS] or (Device(),)
    return tuple(Device() if index is None else usable[index] for index in wanted)


def check_names(wanted: Sequence[Entry]) -> None:
    """Raises InputError if an entry names a machine that is not listed. It makes no connection."""
    for entry in wanted:
        if isinstance(entry, RemoteEntry) and entry.machine not in (listed := machines.listed()):
            raise InputError(
                f"devices names the machine {entry.machine}, which {machines.VARIABLE} does not list. It lists "
                f"{', '.join(listed) or 'none'}. Set devices to auto."
            )


def gather(
    wanted: Sequence[Entry], without: Collection[str], own_versions: Callable[[], Mapping[str, str]]
) -> tuple[list[Device], list[str]]:
    """Returns the other machines' devices, and notes. An unusable machine is an error only if it was named."""
    check_names(wanted)
    far = [entry for entry in wanted if isinstance(entry, RemoteEntry)]
    if (wanted and not far) or not (listed := machines.listed()):
        return [], []
    ours = own_versions()
    names = [name for name in dict.fromkeys([entry.machine for entry in far] or listed) if name not in without]
    devices, notes = [], []
    for name, offer in machines.discovery.offers([listed[name] for name in names], ours, needed=bool(far)).items():
        if isinstance(offer, MachineError):
            if far:
                raise MachineError(name, offer.cause)
            notes.append(f"The machine {name} is left out. It {offer.cause}")
            continue
        for position in [entry.position for entry in far if entry.machine == name] or range(len(offer.devices)):
            if position >= len(offer.devices):
                have = ", ".join(f"{name}:{n} ({model or 'cpu'})" for n, (_, model, _) in enumerate(offer.devices))
                raise InputError(f"devices names {name}:{position}, but that machine offers only {have}.")
            devices.append(Device(*offer.devices[position], machine=listed[name], position=position))
        if unlike := versions.differences(ours, offer.versions, decisive=False):
            notes.append(f"The machine {name} has {unlike}. That changes the video only by rounding.")
    return devices, notes
