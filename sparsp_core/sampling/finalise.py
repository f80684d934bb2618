"""How a run ends: what it saves, reports and passes on, and what is kept when it goes wrong."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import comfy.model_management as memory
import torch

from sparsp_core import comfy_compat
from sparsp_core.sampling.job import VideoJob
from sparsp_core.sampling.latents import Latent
from sparsp_core.sampling.output_buffer import OutputBuffer
from sparsp_core.storage import room
from sparsp_core.storage.jobs import StoredJob
from sparsp_core.storage.journal import Journal
from sparsp_core.ui.output import at_once
from sparsp_core.ui.progress import StreamProgress, stops

_CONNECT = (
    " This is only a draft. Unless a later node decodes it, connect a vae and press Run: the video is decoded, "
    "not sampled again."
)


@dataclass(frozen=True, kw_only=True)
class Result:
    """A run's outputs. `latent` and `videos` are only what is final, maybe nothing; `with_drafts` has the rest."""

    latent: Latent | None
    denoised: Latent | None
    videos: Sequence[Path] = ()
    entries: Sequence[dict[str, str]] = ()
    with_drafts: Sequence[dict[str, str]] = ()
    no_video: str
    report: dict[str, Any]


class Finaliser:
    """Saves a run's videos and writes its report, whose seconds count from when this object is made."""

    def __init__(
        self, job: VideoJob, buffer: OutputBuffer, journal: Journal, stored: StoredJob, progress: StreamProgress
    ) -> None:
        self._stored = stored
        self._job, self._buffer, self._journal, self._progress = job, buffer, journal, progress
        self._began = time.monotonic()

    def salvage(self) -> str:
        """Save the segments that exist, and say what is safe."""
        buffer, journal, text = self._buffer, self._journal, ""
        with contextlib.suppress(OSError, av.FFmpegError):
            if videos := buffer.save(at_once):
                text = f" The video so far is {videos[0]}."
        with contextlib.suppress(OSError):
            journal.write_blocks()
        if not journal.begun:
            self._stored.remove()
        elif journal.complete:
            text += (
                f" The latents so far ({buffer.done} of {len(buffer.spans)} blocks finished) are safe in "
                f"{journal.folder}. Queue the same job again to go on; the devices, vae and output may differ."
            )
        logging.info("SparSP: the run did not finish.%s", text)
        return text

    def _when_there_is_room(self, write: Callable[[], Any], folder: Path) -> Any:
        return room.when_there_is_room(write, folder, self._progress.check, self._progress.wait_for)

    def _end_journal(self, decoded: bool) -> None:
        """Completes or removes the journal. In a prompt it stays even once `decoded`, since a later node may fail."""
        journal, stored = self._journal, self._stored
        if not decoded:
            with contextlib.suppress(OSError):  # the journal has a note on it
                self._when_there_is_room(journal.write_blocks, journal.folder)
        if not journal.begun or (decoded and not self._progress.queue):
            stored.remove()
        elif self._buffer.whole and not self._buffer.faults:
            stored.mark_whole()

    def result(self, pool_report: Mapping[str, Any]) -> Result:
        job, buffer, whole = self._job, self._buffer, self._buffer.whole
        drafts = buffer.drafts.finish(buffer.final)
        denoised = self._latent(self._denoised()) if job.request.denoised and buffer.done else None
        with_drafts = [] if whole else buffer.save_with_drafts(drafts, self._journal.note)
        videos = buffer.save(functools.partial(self._when_there_is_room, folder=job.output.folder))
        self._end_journal(decoded=whole and bool(videos) and not buffer.faults)
        if not whole:
            stops[comfy_compat.current_node()] += 1
        report = {
            "version": 1,
            "seconds": round(time.monotonic() - self._began, 3),
            "complete": whole,
            "blocks": len(buffer.spans),
            "finished_blocks": buffer.done,
            "final_frames": sum(segment.frames for segment in buffer.segments.written if not segment.batch),
            "draft_frames": sum(draft.frames for draft in drafts if not draft.batch),
            **pool_report,
            "settings": job.settings() | pool_report["settings"],
            "notes": [*job.notes, *self._journal.notes, *buffer.faults.values(), *pool_report["notes"]],
        }
        self._progress.update(with_drafts=with_drafts)
        self._progress.report(report, "done" if whole else "stopped", self._advice(report))
        return Result(
            latent=self._latent(buffer.latents) if buffer.done else None,
            denoised=denoised,
            videos=videos,
            entries=self._progress.state["videos"],
            with_drafts=with_drafts,
            no_video=job.no_video,
            report=report,
        )

    def _advice(self, report: Mapping[str, Any]) -> str:
        if report["complete"] and self._buffer.faults:
            again = " The next run only decodes." * self._journal.complete
            return f"{' '.join(self._buffer.faults.values())}{again}"
        if report["complete"]:
            return self._job.no_video + _CONNECT * (
                not self._job.request.vae and self._job.request.ends_clean and self._stored.whole
            )
        final, draft = (report[f"{kind}_frames"] / self._job.fps for kind in ("final", "draft"))
        length = self._buffer.spans[-1].stop / self._job.fps
        return f"Of {length:.1f} s, {final:.1f} s are final and {draft:.1f} s are a draft. Resume goes on from here."

    def _denoised(self) -> torch.Tensor:
        """The model's last estimate of each finished block, as rows. Blocks that were not sampled are as they came."""
        rows = self._buffer.latents.clone()
        for block, span in enumerate(self._job.plan.blocks[: self._buffer.done]):
            if found := self._journal.block(block, "denoised"):
                rows[:, :, span.start : span.stop] = found[0]
        return rows

    def _latent(self, rows: torch.Tensor) -> Latent:
        """Returns the LATENT output, with the guides behind the video again, as LTXVCropGuides expects."""
        job, buffer, given = self._job, self._buffer, self._job.asked
        parts = job.streams.result(rows[:, :, : job.plan.blocks[buffer.done - 1].stop])
        if job.guides:
            parts[0] = torch.cat([parts[0], job.guides.latents.to(parts[0])], 2)
        latent = {key: value for key, value in given.latent.items() if buffer.sampled or key != "noise_mask"}
        if "noise_mask" in latent and given.sound and given.sound.mask is not None:
            latent["noise_mask"] = comfy_compat.nested([latent["noise_mask"], given.sound.mask])
        device = memory.intermediate_device()
        return latent | {"samples": comfy_compat.nested([part.to(device).contiguous() for part in parts])}
