"""What the workers of the benchmarks' servers run: the usual service, with a link that can be slowed."""

import pkgutil
from typing import Any

from sparsp_core.transport.link import Link
from testkit.slow_link import SlowLink


def start(link: Link, usual: str, **setup: Any) -> Any:
    service = pkgutil.resolve_name(usual)(link, **setup)
    service.__class__ = type("SlowService", (SlowLink, type(service)), {})
    return service
