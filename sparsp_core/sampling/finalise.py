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
from sparsp_core.sampling import conditioning, edit_list
from sparsp_core.sampling.film import Film, Shot
from sparsp_core.sampling.latents import Latent, latent_of, streams_of
from sparsp_core.sampling.output_buffer import OutputBuffer
from sparsp_core.storage import room, takes
from sparsp_core.storage.jobs import StoredJob
from sparsp_core.ui.output import at_once, entry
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

    def __init__(self, film: Film, buffer: OutputBuffer, stored: StoredJob, progress: StreamProgress) -> None:
        self._film, self._job, self._buffer, self._stored, self._progress = film, film.first, buffer, stored, progress
        self._began = time.monotonic()

    @property
    def _begun(self) -> bool:
        return any(journal.begun for journal in self._film.journals)

    @property
    def _complete(self) -> bool:
        return all(journal.complete for journal in self._film.journals)

    def _write_blocks(self) -> None:
        for journal in self._film.journals:
            journal.write_blocks()

    def salvage(self) -> str:
        """Save the segments that exist, and say what is safe."""
        buffer, text = self._buffer, ""
        with contextlib.suppress(OSError, av.FFmpegError):
            if videos := buffer.save(at_once):
                text = f" The video so far is {videos[0]}."
        with contextlib.suppress(OSError):
            self._write_blocks()
        self._keep_shots()
        if not self._begun:
            self._stored.remove()
        elif self._complete:
            text += (
                f" The latents so far ({buffer.done} of {len(buffer.spans)} blocks finished) are safe in "
                f"{self._stored.folder}. Queue the same job again to go on; the devices, vae and output may differ."
            )
        logging.info("SparSP: the run did not finish.%s", text)
        return text

    def _keep_shots(self) -> None:
        """Marks a film's finished shots, which then outlast its job."""
        for shot in self._film.shots if len(self._film.shots) > 1 else ():
            if shot.sampled:
                StoredJob(shot.journal.folder).mark_whole()

    def _when_there_is_room(self, write: Callable[[], Any], folder: Path) -> Any:
        return room.when_there_is_room(write, folder, self._progress.check, self._progress.wait_for)

    def _end_journal(self, decoded: bool) -> None:
        """Completes or removes the journal. In a prompt it stays even once `decoded`, since a later node may fail."""
        stored = self._stored
        if not decoded:
            with contextlib.suppress(OSError):  # the journal has a note on it
                self._when_there_is_room(self._write_blocks, stored.folder)
        self._keep_shots()
        if not self._begun or (decoded and not self._progress.queue):
            stored.remove()
        elif self._buffer.whole and not self._buffer.faults:
            stored.mark_whole()

    def result(self, pool_report: Mapping[str, Any]) -> Result:
        job, buffer, whole = self._job, self._buffer, self._buffer.whole
        drafts = buffer.drafts.finish(buffer.final)
        latent = self._latent() if buffer.done else None
        denoised = (
            self._latent(list(map(self._denoised, self._film.shots))) if job.request.denoised and latent else None
        )
        with_drafts = [] if whole else buffer.save_with_drafts(drafts, self._film.journals[0].note)
        videos = buffer.save(functools.partial(self._when_there_is_room, folder=job.output.folder))
        saved_takes = self._save_takes(latent, videos) if latent and job.output.settings.keep_take else []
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
            "shots": len(self._film.shots),
            "cuts": buffer.cuts[1:],
            "takes": [entry(path, job.output.kind) for path in saved_takes],
            **pool_report,
            "settings": self._film.lead.settings() | pool_report["settings"],
            "notes": [*self._film.notes, *buffer.faults.values(), *pool_report["notes"]],
        }
        self._progress.update(with_drafts=with_drafts)
        self._progress.report(report, "done" if whole else "stopped", self._advice(report))
        return Result(
            latent=latent,
            denoised=denoised,
            videos=videos,
            entries=self._progress.state["videos"],
            with_drafts=with_drafts,
            no_video=job.no_video,
            report=report,
        )

    def _advice(self, report: Mapping[str, Any]) -> str:
        if report["complete"] and self._buffer.faults:
            again = " The next run only decodes." * self._complete
            return f"{' '.join(self._buffer.faults.values())}{again}"
        if report["complete"]:
            return self._job.no_video + _CONNECT * (
                not self._job.request.vae and self._job.request.ends_clean and self._stored.whole
            )
        final, draft = (report[f"{kind}_frames"] / self._job.fps for kind in ("final", "draft"))
        length = self._buffer.spans[-1].stop / self._job.fps
        return f"Of {length:.1f} s, {final:.1f} s are final and {draft:.1f} s are a draft. Resume goes on from here."

    def _save_takes(self, latent: Latent, videos: Sequence[Path]) -> list[Path]:
        output, saved, guides = self._job.output, [], latent.get(edit_list.GUIDES)
        values = {
            key: value for key, value in latent.items() if key == edit_list.KEY or isinstance(value, int | float | str)
        }
        for item, video in enumerate(videos):
            streams = [each[item : item + 1] for each in streams_of(latent["samples"])]
            own = values | ({} if guides is None else {edit_list.GUIDES: guides[item : item + 1]})
            write = functools.partial(
                takes.write, video.with_suffix(takes.SUFFIX), streams, own, output.settings.metadata
            )
            try:
                saved.append(self._when_there_is_room(write, output.folder))
            except OSError as error:
                self._film.journals[0].note(f"The video is saved, but its take could not be: {error}")
        return saved

    @staticmethod
    def _denoised(shot: Shot) -> torch.Tensor:
        """The model's last estimate of each finished block, as rows. Blocks that were not sampled are as they came."""
        job, rows = shot.job, shot.rows.clone()
        if job.request.ends_clean and (job.request.redo or job.request.blocks.hold_colour):
            return rows  # the estimates lack what was done to the finished blocks
        for block, span in enumerate(job.plan.blocks[: shot.done]):
            if found := shot.journal.block(block, "denoised"):
                rows[:, :, span.start : span.stop] = found[0]
        return rows

    def _latent(self, rows: Sequence[torch.Tensor] | None = None) -> Latent:
        """Returns the LATENT output. A single shot has its guides behind it again, as LTXVCropGuides expects."""
        job, given, alone = self._job, self._job.asked, self._film.one_shot
        parts, scenes = self._film.so_far(rows)
        if job.guides and alone:
            parts[0] = torch.cat([parts[0], job.guides.latents.to(parts[0])], 2)
        masked = alone and self._buffer.sampled and not given.redo
        latent = {key: value for key, value in given.latent.items() if masked or key != "noise_mask"}
        if "noise_mask" in latent and given.sound and given.sound.mask is not None:
            latent["noise_mask"] = comfy_compat.nested([latent["noise_mask"], given.sound.mask])
        if not given.scene and (guides := conditioning.appended_guides(given.positive, given.latent)) is not None:
            latent[edit_list.GUIDES] = guides
        latent |= edit_list.record(job.fps, scenes, parts[0].shape[2] - sum(scene.latents for scene in scenes))
        device = memory.intermediate_device()
        return latent | latent_of([part.to(device).contiguous() for part in parts])
