"""What a run tells its client while it lasts."""

import collections
import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from comfy_execution.utils import get_executing_context

from sparsp_core.comfy_compat import current_node, running_server
from sparsp_core.ui.output import entry
from sparsp_core.video.drafts import Draft
from sparsp_core.video.stream import Segment

Self = TypeVar("Self", bound="Progress")

REMEMBERED = 16
runs: dict[str, "Progress"] = {}  # the latest run of each workflow's node, for a page that is loaded afresh
stops: collections.Counter[str] = collections.Counter()  # by node; a new count keeps a partial result out of the cache
_NO_ITEM: Any = (0, "", {}, {}, [])
_muting: list["Progress"] = []


def workflow_id(extra_pnginfo: Any) -> str | None:
    """Returns the id of a prompt's workflow. Only a prompt from the editor has one."""
    workflow = extra_pnginfo.get("workflow") if isinstance(extra_pnginfo, dict) else None
    found = workflow.get("id") if isinstance(workflow, dict) else None
    return found if isinstance(found, str) else None


def key(status: Mapping[str, Any]) -> str:
    return f"{status['workflow']}/{status['node']}" if status["workflow"] else status["node"]


class Progress:
    """A run's status, sent as `state` in `sparsp.status` events. Sending only queues, so no client can slow a run."""

    stoppable = False

    def __init__(self, interrupt: Callable[[], None], has_panel: bool = False) -> None:
        context, self._has_panel = get_executing_context(), has_panel
        self._address = {"prompt_id": context.prompt_id if context else "", "node": current_node()}
        self._reports = not _muting
        self._server = running_server() if self._reports else None
        self.queue = self._server and self._server.prompt_queue  # None for a script's run, or the Doctor's
        self.check, self._said, self.began = interrupt, 0.0, time.time()
        self.prompt_id: str = self._address["prompt_id"]
        running = self.queue.get_current_queue_volatile()[0] if self.queue else ()
        # The running prompt's entry in ComfyUI's queue: its number, id, graph, extra_data and outputs.
        self.item: Any = next((item for item in running if item[1] == self.prompt_id), _NO_ITEM)
        self.state: dict[str, Any] = {
            **self._address,
            "phase": "starting",
            "text": "",
            "stoppable": self.stoppable,
            "began": self.began,
            "workflow": workflow_id(self.item[3].get("extra_pnginfo")),
        }

    def __enter__(self: Self) -> Self:
        if self._reports:
            runs.pop(key(self.state), None)
            runs[key(self.state)] = self
        if len(runs) > REMEMBERED:
            del runs[next(iter(runs))]
        self.say("Checking the inputs")
        return self

    @contextlib.contextmanager
    def muting_nested(self) -> Iterator[None]:
        """Silences the runs that begin inside this block, so that only this one reports to the client."""
        _muting.append(self)
        try:
            yield
        finally:
            _muting.pop()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            cancelled = type(error).__name__ == "InterruptProcessingException"
            self.update(phase="cancelled" if cancelled else "failed", text="Cancelled" if cancelled else str(error))

    def stop(self) -> bool:
        """Ask the run to end early and keep what it has. Returns whether it can."""
        return False

    def to_json(self) -> dict[str, Any]:
        return {"status": self.state, "drafts": [], "blocks": [], "previews": {}}

    def _send(self, event: str, body: dict[str, Any]) -> None:
        if self._server is not None:
            self._server.send_sync(event, body, self._server.client_id)

    def update(self, **changes: Any) -> None:
        self.state = {**self.state, **changes}
        self._send("sparsp.status", self.state)
        if self._server is not None and not self._has_panel:
            self._server.send_progress_text(self.state["text"], self._address["node"], self._server.client_id)

    def say(self, text: str) -> None:
        if time.monotonic() - self._said > 2:
            self._said = time.monotonic()
            logging.info("SparSP: %s", text)
        self.update(text=text)

    def report(self, report: dict[str, Any], phase: str = "done", more: str = "") -> None:
        layout = report["layout"]
        text = f"{phase.capitalize()} in {report['seconds']:.1f} s on {layout['stages']} x {layout['ranks']} workers"
        logging.info("SparSP: %s (stages x ranks). %s", text, " ".join([more, *report["notes"]]).strip())
        text = f"{text}. {more}" if more else text
        self.update(
            phase=phase, text=text, workers=report["workers"], seconds_left=0, notes=report["notes"], report=report
        )


class StreamProgress(Progress):
    """A SparSP sampler's progress, which adds its segments, drafts and previews, and the user's Stop."""

    stoppable = True

    def __init__(self, interrupt: Callable[[], None]) -> None:
        super().__init__(interrupt, has_panel=True)
        self.may_stop = self.stopping = self.stopping_decoder = False
        self.blocks: list[dict[str, Any]] = []
        self.drafts: dict[tuple[int, int], dict[str, Any]] = {}  # the latest, by batch item and index
        self.previews: dict[int, str] = {}
        self._waiting_for = ""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.previews, self.may_stop, self._waiting_for = {}, False, ""
        super().__exit__(kind, error, traceback)

    def stop(self) -> bool:
        """Ask the run to end its sampling, or its decoding if that is all that goes on. Returns whether it can."""
        if may := self.may_stop:
            self.stopping_decoder |= self.state["phase"] == "decoding"
            self.stopping = True
        return may

    def to_json(self) -> dict[str, Any]:
        drafts = list(self.drafts.values())  # before the blocks, which take their place
        return {"status": self.state, "drafts": drafts, "blocks": list(self.blocks), "previews": dict(self.previews)}

    def update(self, **changes: Any) -> None:
        super().update(**changes | ({"text": self._waiting_for} if self._waiting_for else {}))

    def note(self, text: str) -> None:
        self.update(notes=[*self.state.get("notes", ()), text])

    def wait_for(self, reason: str) -> None:
        """Shows the reason for a wait in place of every other text, until it is taken back with ""."""
        self._waiting_for = reason
        logging.warning("SparSP: %s", text := reason or "The wait is over.")
        self.update(text=text)

    def preview(self, block: int, image: str) -> None:
        self.previews[block] = image
        self._send("sparsp.preview", {**self._address, "block": block, "image": image})

    def _file(self, segment: Segment) -> dict[str, Any]:
        where = {name: value for name, value in vars(segment).items() if name != "path"}
        return {**self._address, **where, "file": entry(segment.path, "temp")}

    def segment(self, segment: Segment) -> None:
        self.blocks.append(self._file(segment))
        self.drafts.pop((segment.batch, segment.index), None)
        self._send("sparsp.block", self.blocks[-1])

    def draft(self, draft: Draft) -> None:
        body = self.drafts[draft.batch, draft.index] = self._file(draft)
        self._send("sparsp.draft", body)
