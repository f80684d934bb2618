"""How a run ends: what it saves, reports and passes on, and what is kept when it goes wrong."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import comfy.model_management as memory
import torch

from sparsp_core.denoise.journal import Journal
from sparsp_core.host.sampling import forms
from sparsp_core.host.sampling.footage import Footage
from sparsp_core.host.sampling.latents import Latent
from sparsp_core.host.sampling.task import Task
from sparsp_core.host.ui import live
from sparsp_core.host.ui.output import at_once
from sparsp_core.storage import room
from sparsp_core.storage.jobs import Job

_CONNECT = (
    " This is only a draft. Unless a later node decodes it, connect a vae and press Run: the video is decoded, "
    "not sampled again."
)


@dataclass(frozen=True, kw_only=True)
class Result:
    """`latent` and `videos` hold only what is final, which after a Stop may be nothing. `with_drafts` has the rest."""

    latent: Latent | None
    videos: list[Path]
    entries: list[dict[str, str]]
    with_drafts: list[dict[str, str]]
    no_video: str
    report: dict[str, Any]


class Ending:
    """It is made as the run begins, and the report's seconds count from then."""

    def __init__(self, task: Task, footage: Footage, journal: Journal, job: Job, status: live.Live) -> None:
        self._job = job
        self._task, self._footage, self._journal, self._live = task, footage, journal, status
        self._began = time.monotonic()

    def salvage(self) -> str:
        """Save the segments that exist, and say what is safe."""
        footage, journal, text = self._footage, self._journal, ""
        with contextlib.suppress(OSError, av.FFmpegError):
            if videos := footage.save(at_once):
                text = f" The video so far is {videos[0]}."
        with contextlib.suppress(OSError):
            journal.write_blocks()
        if not journal.begun:
            self._job.remove()
        elif journal.complete:
            text += (
                f" The latents so far ({footage.done} of {len(footage.spans)} blocks finished) are safe in "
                f"{journal.folder}. Queue the same job again to go on; the devices, vae and output may differ."
            )
        logging.info("SparSP: the run did not finish.%s", text)
        return text

    def _when_there_is_room(self, write: Callable[[], Any], folder: Path) -> Any:
        return room.when_there_is_room(write, folder, self._live.check, self._live.wait_for)

    def _end_journal(self, decoded: bool) -> None:
        """In a prompt it stays even if the job is `decoded`, since a later node may fail."""
        journal, job = self._journal, self._job
        if not decoded:
            with contextlib.suppress(OSError):  # the journal has a note on it
                self._when_there_is_room(journal.write_blocks, journal.folder)
        if not journal.begun or (decoded and not self._live.queue):
            job.remove()
        elif self._footage.whole and not self._footage.faults:
            job.mark_whole()

    def result(self, pool_report: Mapping[str, Any]) -> Result:
        task, footage, whole = self._task, self._footage, self._footage.whole
        drafts = footage.drafts.finish(footage.final)
        with_drafts = [] if whole else footage.save_with_drafts(drafts, self._journal.note)
        videos = footage.save(functools.partial(self._when_there_is_room, folder=task.output.folder))
        self._end_journal(decoded=whole and bool(videos) and not footage.faults)
        if not whole:
            live.stops[live.current_node()] += 1
        report = {
            "version": 1,
            "seconds": round(time.monotonic() - self._began, 3),
            "complete": whole,
            "blocks": len(footage.spans),
            "finished_blocks": footage.done,
            "final_frames": sum(segment.frames for segment in footage.segments.written if not segment.batch),
            "draft_frames": sum(draft.frames for draft in drafts if not draft.batch),
            **pool_report,
            "settings": task.settings() | pool_report["settings"],
            "notes": [*task.notes, *self._journal.notes, *footage.faults.values(), *pool_report["notes"]],
        }
        self._live.update(with_drafts=with_drafts)
        self._live.report(report, "done" if whole else "stopped", self._advice(report))
        return Result(
            latent=self._latent() if footage.done else None,
            videos=videos,
            entries=self._live.state["videos"],
            with_drafts=with_drafts,
            no_video=task.no_video,
            report=report,
        )

    def _advice(self, report: Mapping[str, Any]) -> str:
        if report["complete"] and self._footage.faults:
            again = " The next run only decodes." * self._journal.complete
            return f"{' '.join(self._footage.faults.values())}{again}"
        if report["complete"]:
            return self._task.no_video + _CONNECT * (
                not self._task.vae and self._task.recipe.ends_clean and self._job.whole
            )
        final, draft = (report[f"{kind}_frames"] / self._task.fps for kind in ("final", "draft"))
        length = self._footage.spans[-1].stop / self._task.fps
        return f"Of {length:.1f} s, {final:.1f} s are final and {draft:.1f} s are a draft. Resume goes on from here."

    def _latent(self) -> Latent:
        """Guides are behind the video again, as LTXVCropGuides expects."""
        task, footage, given = self._task, self._footage, self._task.asked
        parts = task.streams.result(footage.latents[:, :, : task.plan.blocks[footage.done - 1].stop])
        if task.guides:
            parts[0] = torch.cat([parts[0], task.guides.latents.to(parts[0])], 2)
        latent = {key: value for key, value in given.latent.items() if footage.sampled or key != "noise_mask"}
        if "noise_mask" in latent and given.sound and given.sound.mask is not None:
            latent["noise_mask"] = forms.nested([latent["noise_mask"], given.sound.mask])
        device = memory.intermediate_device()
        return latent | {"samples": forms.nested([part.to(device).contiguous() for part in parts])}
