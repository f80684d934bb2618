"""How a run ends: what it saves, reports and passes on, and what is kept when it goes wrong."""

import contextlib
import logging
import time
from collections.abc import Mapping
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

    def __init__(self, task: Task, footage: Footage, journal: Journal, status: live.Live) -> None:
        self._task, self._footage, self._journal, self._live = task, footage, journal, status
        self._began = time.monotonic()

    def salvage(self) -> str:
        """Save the segments that exist, and say what is safe."""
        footage, journal, text = self._footage, self._journal, ""
        with contextlib.suppress(OSError, av.FFmpegError):
            if videos := footage.save():
                text = f" The video so far is {videos[0]}."
        if journal.complete and journal.folder.is_dir():
            text += (
                f" The latents so far ({footage.done} of {len(footage.spans)} blocks finished) are safe in "
                f"{journal.folder}. Queue the same job again to go on; the devices, vae and output may differ."
            )
        logging.info("SparSP: the run did not finish.%s", text)
        return text

    def result(self, pool_report: Mapping[str, Any]) -> Result:
        task, footage, whole = self._task, self._footage, self._footage.whole
        drafts = footage.drafts.finish(footage.final)
        with_drafts = [] if whole else footage.save_with_drafts(drafts, self._journal.note)
        videos = footage.save()
        if not whole:
            live.stops[live.current_node()] += 1
        elif footage.faults or (task.vae is None and task.recipe.ends_clean):
            self._journal.keep_for_decoding()
        else:
            self._journal.remove()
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
            connect = " This is only a draft. Connect a vae and press Run: the video is decoded, not sampled again."
            return self._task.no_video + connect * self._journal.undecoded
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
