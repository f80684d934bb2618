"""Times the link between two workers, beside the plainest way to move the same bytes. It needs only torch."""

import contextlib
import functools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from sparsp_core.diagnostics.figures import Row, interleaved, speed_up
from sparsp_core.pool import links
from sparsp_core.pool.devices import Device
from sparsp_core.pool.pool import Pool
from sparsp_core.pool.requests import ProbeLink, Reset
from sparsp_core.timing import best_time
from sparsp_core.weights.hardware import Cuda

_SERVICE = "sparsp_core.worker.service:Service"
_BURST_BYTES = 200 << 20  # small messages follow each other, as in a layer


def _plain_seconds(device: Device, size: int) -> float:
    """Times the baseline: on a card, copies to and from pinned memory at once; on a CPU, one copy."""
    if device.index is None:
        source, target = torch.ones(2, size, dtype=torch.uint8)
        return best_time(lambda: target.copy_(source), torch.device("cpu"))
    card = next(
        torch.device("cuda", index)
        for index in range(torch.cuda.device_count())
        if str(torch.cuda.get_device_properties(index).uuid) == device.uuid
    )
    pinned, hardware = torch.ones(2, size, dtype=torch.uint8), Cuda(card)
    on_card, streams = pinned.to(card), [torch.cuda.Stream(card), torch.cuda.Stream(card)]

    def both_ways() -> None:
        for stream, target, source in zip(streams, (pinned[0], on_card[1]), (on_card[0], pinned[1]), strict=True):
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)
        torch.cuda.synchronize(card)

    with contextlib.ExitStack() as stack:
        if hardware.pin(pinned):
            stack.callback(hardware.unpin, pinned)
        return best_time(both_ways, card)


def _seconds(pool: Pool, senders: list[int], size: int, burst: int) -> float:
    """Returns the seconds for each message of a burst between the two workers."""
    answers = pool.call([0, 1], ProbeLink(workers=[0, 1], senders=senders, size=size, burst=burst, rounds=2))
    if any(wrong for _, wrong in answers):
        raise links.BadLinkError(f"wrong bytes arrived in a message of {size} bytes")
    return max(answers[sender][0] for sender in senders) / burst


def rows(two: Sequence[Device], megabytes: Sequence[int], repeats: int) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        pools = {}
        for way in sorted(set(links.ways(two, "distributed", [])) - {"unpinned"}, reverse=True):
            pools[way] = pool = stack.enter_context(contextlib.closing(Pool(two, _SERVICE, {})))
            pool.call(pool.everyone, Reset())
            probed = min(links.open_links(pool, way, True)[1])
            trip = min(_seconds(pool, [0], 1024, 1) for _ in range(20))
            figures: dict[str, Any] = {"devices": [f"{device.name} {device.model}".strip() for device in two]}
            figures["probed_gigabytes_per_second"] = round(probed / 1e9, 1)
            yield f"link, {way}", figures | {"round_trip_milliseconds": round(1e3 * trip, 2)}
        for size in (count << 20 for count in megabytes):
            burst = max(1, min(16, _BURST_BYTES // size))
            runs = {"plain": functools.partial(_plain_seconds, two[0], size)}
            for way, pool in pools.items():
                runs[way] = functools.partial(_seconds, pool, [0], size, burst)
                runs[f"{way}, both ways"] = functools.partial(_seconds, pool, [0, 1], size, burst)
            seconds = interleaved(dict(runs), repeats)
            figures = {"share_of_plain": speed_up(seconds["plain"], seconds["shared"])}
            if "distributed" in pools:
                figures["over_distributed"] = speed_up(seconds["distributed"], seconds["shared"])
            rates = {name: round(size / statistics.median(each) / 1e9, 1) for name, each in seconds.items()}
            yield f"link at {size >> 20} MB", {"gigabytes_per_second": rates, **figures}
