"""The link between two workers, beside the plainest way to move the same bytes. It needs only torch."""

import argparse
import os
from collections.abc import Sequence

from benchmarks.common import Results
from sparsp_core.diagnostics.link import rows
from sparsp_core.pool import devices

MEGABYTES = (1, 16, 200)


def link(
    results: Results, wanted: Sequence[int | None] = (), megabytes: Sequence[int] = MEGABYTES, repeats: int = 5
) -> None:
    """Unless two devices are `wanted`: the first two cards, or the only one twice, or two CPU workers."""
    two = (devices.resolve(wanted, os.environ.get("CUDA_VISIBLE_DEVICES")) * 2)[:2]
    results.extend(rows(two, megabytes, repeats))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="auto", help="two, such as 0,1 or 0,0 or cpu,cpu")
    parser.add_argument("--megabytes", type=int, nargs="+", default=MEGABYTES)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if len(wanted := devices.own(devices.parse(args.devices))) not in (0, 2):
        parser.error(f"--devices is {args.devices!r}. Name two, such as 0,1.")
    link(Results("link"), wanted, args.megabytes, args.repeats)
