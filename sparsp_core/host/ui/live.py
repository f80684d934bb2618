"""What a run tells its client while it lasts."""

import collections
import logging
import sys
import time
from collections.abc import Callable
from typing import Any

from comfy_execution.utils import get_executing_context

from sparsp_core.host.ui.output import entry
from sparsp_core.video.stream import Segment

_REMEMBERED = 16
runs: dict[str, "Live"] = {}  # the latest run of each node, for a page that is loaded afresh
stops: collections.Counter[str] = collections.Counter()  # by node; a new count keeps a partial result out of the cache


def current_node() -> str:
    context = get_executing_context()
    return str(context.node_id) if context else ""


class Live:
    """`state` is the body of the `sparsp.status` event. Sending only queues a message, so no client can slow a run."""

    def __init__(self, interrupt: Callable[[], None], stoppable: bool = False, workflow: str | None = None) -> None:
        context = get_executing_context()
        self._address = {"prompt_id": context.prompt_id if context else "", "node": current_node()}
        self._server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
        self.check, self._said = interrupt, 0.0
        self.prompt_id: str = self._address["prompt_id"]
        self.may_stop = self.stopping = False
        self.state: dict[str, Any] = {
            **self._address,
            "phase": "starting",
            "text": "",
            "stoppable": stoppable,
            "workflow": workflow,
        }
        self.blocks: list[dict[str, Any]] = []
        self.previews: dict[int, str] = {}

    def __enter__(self) -> "Live":
        runs.pop(self._address["node"], None)
        runs[self._address["node"]] = self
        if len(runs) > _REMEMBERED:
            del runs[next(iter(runs))]
        self.say("Checking the inputs")
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.previews, self.may_stop = {}, False
        if error is not None:
            cancelled = type(error).__name__ == "InterruptProcessingException"
            self.update(phase="cancelled" if cancelled else "failed", text="Cancelled" if cancelled else str(error))

    def stop(self) -> bool:
        """Ask the run to end with what is finished. Whether it can: it must have begun to sample, and not be done."""
        self.stopping = self.stopping or self.may_stop
        return self.may_stop

    def _send(self, event: str, body: dict[str, Any]) -> None:
        if self._server is not None:
            self._server.send_sync(event, body, self._server.client_id)

    def update(self, **changes: Any) -> None:
        self.state = {**self.state, **changes}
        self._send("sparsp.status", self.state)
        if self._server is not None and not self.state["stoppable"]:  # a stock sampler has no panel of ours
            self._server.send_progress_text(self.state["text"], self._address["node"], self._server.client_id)

    def say(self, text: str) -> None:
        if time.monotonic() - self._said > 2:
            self._said = time.monotonic()
            logging.info("SparSP: %s", text)
        self.update(text=text)

    def preview(self, block: int, image: str) -> None:
        self.previews[block] = image
        self._send("sparsp.preview", {**self._address, "block": block, "image": image})

    def segment(self, segment: Segment) -> None:
        where = {name: getattr(segment, name) for name in ("batch", "index", "first_frame", "frames")}
        self.blocks.append({**self._address, **where, "file": entry(segment.path, "temp")})
        self._send("sparsp.block", self.blocks[-1])

    def report(self, report: dict[str, Any], phase: str = "done") -> None:
        layout = report["layout"]
        text = f"{phase.capitalize()} in {report['seconds']:.1f} s on {layout['stages']} x {layout['ranks']} workers"
        logging.info("SparSP: %s (stages x ranks). %s", text, " ".join(report["notes"]))
        self.update(phase=phase, text=text, workers=report["workers"], seconds_left=0, report=report)
