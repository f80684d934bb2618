"""Watches ComfyUI's queue to start a prompt's workers beside its loaders and encoders, and to notice its end."""

import logging
import threading
import time
from collections.abc import Iterable
from typing import Any

from sparsp_core import prompt
from sparsp_core.pool.settings import PoolSettings
from sparsp_core.ui import delivery, switch

_USERS = ("SparSPModel", *prompt.SAMPLERS)
_POLL_SECONDS = 0.05
_VALIDATION_SECONDS = 10  # between a prompt's arrival and its place in the queue


def wanted(graph: prompt.Graph, outputs: Iterable[str]) -> PoolSettings | None:
    """Returns a valid prompt's pool settings, if its outputs need a pool and these are typed in, not computed."""
    needed = prompt.upstream(graph, outputs)
    kinds = {node["class_type"] for node in needed.values()}
    # The switch is also on for pictures, whose latents have no length.
    video = any("width" in node["inputs"] and node["inputs"].get("length", 1) != 1 for node in needed.values())
    if not kinds.intersection(_USERS) and not (switch.NODE in kinds and video):
        return None
    pools = [node for node in needed.values() if node["class_type"] == "SparSPPool"]
    if len(pools) > 1 or any(map(prompt.sources, pools)):
        return None
    return PoolSettings(**pools[0]["inputs"]) if pools else PoolSettings()


class Prewarmer:
    """Starts the running prompt's pool early. A waiting prompt gets none, since its workers would take memory."""

    def __init__(self, server: Any) -> None:
        self._server, self._arrived = server, threading.Event()
        self._thread = threading.Thread(target=self._watch, name="sparsp-early", daemon=True)
        server.add_on_prompt_handler(self._on_prompt)

    def _on_prompt(self, request: Any) -> Any:
        self._arrived.set()
        if self._thread.ident is None:
            self._thread.start()
        return request

    def _running(self) -> Any:
        return next(iter(self._server.prompt_queue.get_current_queue_volatile()[0]), None)

    def _watch(self) -> None:
        while self._arrived.wait():
            self._arrived.clear()
            patience = time.monotonic() + _VALIDATION_SECONDS
            while self._server.prompt_queue.get_tasks_remaining() or time.monotonic() < patience:
                if item := self._running():
                    self._accompany(item)
                time.sleep(_POLL_SECONDS)
                delivery.settle(self._server.prompt_queue)

    def _accompany(self, item: Any) -> None:
        def check() -> None:
            if self._running() is not item:
                raise InterruptedError("its prompt has ended")

        warm = None
        try:
            if settings := wanted(item[2], item[4]):
                from sparsp_core.engine import pools

                warm = pools.prewarm(settings, check)
        except Exception as error:  # the node meets it too, and shows it
            logging.debug("SparSP: the workers were not started early: %r", error)
        while self._running() is item:
            time.sleep(_POLL_SECONDS)
        if warm:
            pools.close_when_idle(warm)
