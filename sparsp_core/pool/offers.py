"""The devices that a pool gets from other machines."""

from collections.abc import Callable, Collection, Mapping, Sequence

from sparsp_core.errors import InputError, MachineError
from sparsp_core.network import machines, versions
from sparsp_core.pool.devices import Device, Entry, Far


def check_names(wanted: Sequence[Entry]) -> None:
    """It makes no connection."""
    for entry in wanted:
        if isinstance(entry, Far) and entry.machine not in (listed := machines.listed()):
            raise InputError(
                f"devices names the machine {entry.machine}, which {machines.VARIABLE} does not list. It lists "
                f"{', '.join(listed) or 'none'}. Set devices to auto."
            )


def gather(
    wanted: Sequence[Entry], without: Collection[str], own_versions: Callable[[], Mapping[str, str]]
) -> tuple[list[Device], list[str]]:
    """The devices, machine by machine, and notes. A machine that cannot be used is an error only if it was named."""
    check_names(wanted)
    far = [entry for entry in wanted if isinstance(entry, Far)]
    if (wanted and not far) or not (listed := machines.listed()):
        return [], []
    ours = own_versions()
    names = [name for name in dict.fromkeys([entry.machine for entry in far] or listed) if name not in without]
    devices, notes = [], []
    for name, offer in machines.survey.offers([listed[name] for name in names], ours, needed=bool(far)).items():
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
