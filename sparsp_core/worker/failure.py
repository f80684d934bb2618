"""How a worker tells the host that something failed."""

import traceback

from sparsp_core.transport.wiring import HOST
from sparsp_core.worker.link import Link
from sparsp_core.worker.out_of_memory import is_out_of_memory


def report(link: Link, error: BaseException, request: int | None) -> None:
    """The host ends the pool, unless all that happened is that a `request` ran out of memory."""
    body = {"cause": f"{type(error).__name__}: {error}", "traceback": "".join(traceback.format_exception(error))}
    serving = link.request if request is None else request
    link.mesh.send([HOST], "failed", {**body, "memory": is_out_of_memory(error), "id": request, "serving": serving})
