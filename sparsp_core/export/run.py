"""An export's run: segments on the disk, from which it goes on after a fault, and the files that are made of them."""

import contextlib
import functools
import itertools
import logging
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import comfy.model_management as memory
import comfy.utils
from torch import Tensor

from sparsp_core.engine import pools
from sparsp_core.engine.decoding import parallel_vae
from sparsp_core.engine.decoding.sound import soundtrack
from sparsp_core.engine.engine import Engine
from sparsp_core.engine.handle import PoolHandle
from sparsp_core.errors import RequestError, WorkerError, WorkerMemoryError
from sparsp_core.export.pipeline import Pipeline
from sparsp_core.export.request import ExportRequest
from sparsp_core.storage import room
from sparsp_core.storage.jobs import StoredJob
from sparsp_core.ui.output import entry, journal_root
from sparsp_core.ui.progress import Progress
from sparsp_core.video import aac, formats

SEGMENT_FRAMES = 96  # of the source
_SOUND_SECONDS = 10


@dataclass(frozen=True)
class Exported:
    """The first video, and all the files as ComfyUI's /view names them."""

    video: Path
    entries: list[dict[str, str]]


class _Export:
    def __init__(self, request: ExportRequest, progress: Progress) -> None:
        self._request, self._progress, self._notes = request, progress, list(request.notes)
        edit, name = request.edit, request.output.next_path(extension="").name.rsplit("_", 2)[0]
        progress.say("Reading the weights, to find what an earlier export has left")
        mark = f".unfinished-{request.identity(progress.check)[:12]}"  # the name itself may have the time in it
        self.folder = next(request.output.folder.glob(f"*{mark}"), request.output.folder / f"{name}{mark}")
        self._scenes = edit.split(edit.streams)
        self._lengths = [stop - start for start, stop in itertools.pairwise(edit.first_frames)]
        self._items, self._on_host = range(len(edit.streams[0])), False
        self._bar, self._shown = comfy.utils.ProgressBar(len(self._items) * request.frames), 0.0

    def _note(self, text: str) -> None:
        if text not in self._notes:
            logging.warning("SparSP: %s", text)
            self._notes.append(text)

    def _segments(self, item: int, scene: int) -> dict[Path, range]:
        length, extension = self._lengths[scene], self._request.encoding.format.extension
        spans = (range(start, min(length, start + SEGMENT_FRAMES)) for start in range(0, length, SEGMENT_FRAMES))
        return {self.folder / f"{item}_{scene}_{span.start}{extension}": span for span in spans}

    def _missing(self) -> int:
        """The number of finished frames that are in no segment yet."""
        every = (self._segments(*each) for each in itertools.product(self._items, range(len(self._scenes))))
        return self._request.multiplier * sum(
            len(span) for own in every for path, span in own.items() if not path.exists()
        )

    def check_room(self) -> None:
        request, encoding = self._request, self._request.encoding
        whole = encoding.estimated_bytes(len(self._items) * request.frames)
        needs = [(request.output.folder, whole + encoding.estimated_bytes(self._missing()))]
        needs += [(request.output.segment_folder, whole)] * (encoding.format.name == "png")
        room.check(needs, StoredJob(journal_root() / "export"))

    def _counted(self, frames: Iterator[Tensor], handle: PoolHandle, before: int) -> Iterator[Tensor]:
        for count, frame in enumerate(frames, before):
            self._progress.check()
            if time.monotonic() - self._shown > 0.5:
                self._shown, pool = time.monotonic(), handle.pool
                self._bar.update_absolute(count)
                workers = [{"device": pool.devices[worker].name, **pool.meters[worker]} for worker in pool.near]
                self._progress.update(
                    text=f"Exporting frame {count + 1} of {self._bar.total}", workers=workers, notes=self._notes
                )
            yield frame

    def _nan(self, socket: str, _: float) -> None:
        self._note(f"{socket} gave NaN or infinite values. Load another copy of it, or start ComfyUI with --fp32-vae.")

    def _attempt(self, handle: PoolHandle) -> None:
        request, pipeline = self._request, Pipeline(self._request, handle, self._on_host, self._note)
        for item, (scene, (latents, *_)) in itertools.product(self._items, enumerate(self._scenes)):
            left = list(itertools.dropwhile(lambda each: each[0].exists(), self._segments(item, scene).items()))
            if left:
                own = latents[item : item + 1, :, request.edit.scenes[scene].trim :]
                made = pipeline.frames(own, left[0][1].start, functools.partial(self._nan, "vae"))
                frames = self._counted(made, handle, self._bar.total - self._missing())
                for path, span in left:
                    request.encoding.write_segment(path, itertools.islice(frames, request.multiplier * len(span)))

    def write_segments(self) -> None:
        """What fails on the workers is left to ComfyUI's own process, which has its own ways with little memory."""
        self.folder.mkdir(exist_ok=True)
        for partial in self.folder.glob("*.partial"):
            partial.unlink()
        settings, vae_failed = self._request.pool or pools.latest_settings(), False
        with Engine(settings, self._progress, local=True) as engine, contextlib.ExitStack() as left_out:
            while self._missing():
                try:
                    engine.run(self._attempt)
                except (RequestError, WorkerMemoryError) as error:
                    engine.give_back()
                    models = self._request.upscale_model or self._request.interp_model
                    if models and not self._on_host and getattr(error, "request", None) not in parallel_vae.REQUESTS:
                        self._on_host = True
                        self._note(f"The models run in ComfyUI's own process. {str(error).splitlines()[0]}")
                    elif vae_failed:
                        raise
                    else:
                        vae_failed = True
                        left_out.enter_context(parallel_vae.left_to_host(self._request.vae, _as_request_error(error)))
            self._notes += engine.notes

    def _sound(self, item: int) -> formats.Sound | None:
        request, edit, path = self._request, self._request.edit, self.folder / "sound.raw"
        if request.audio_vae is None:
            return None
        scenes = [
            (own[item : item + 1], first, scene.trim)
            for (_, own), first, scene in zip(self._scenes, edit.first_frames, edit.scenes, strict=False)
        ]
        track = soundtrack(request.audio_vae, edit.video, scenes, edit.fps, functools.partial(self._nan, "audio_vae"))
        frames, step = edit.first_frames[-1], round(_SOUND_SECONDS * edit.fps)
        for scene in track.scenes:
            scene.known = scene.length
        with path.open("wb") as file:
            for start in range(0, frames, step):
                self._progress.check()
                file.write(track.take(range(start, min(frames, start + step)))[0].T.numpy().tobytes())
            file.truncate(8 * aac.sample_at(frames, edit.fps, track.rate))
        return formats.Sound(path, track.rate, track.gains()[0])

    def _save(self, item: int) -> tuple[Path, list[Path]]:
        """Returns the video, and the files for the user. A folder of pictures has its video in the temp folder."""
        request, check, sound = self._request, self._progress.check, self._sound(item)
        output, form = request.output, request.encoding.format
        segments = [path for scene in range(len(self._scenes)) for path in self._segments(item, scene)]
        if form.name != "png":
            request.encoding.join(
                segments, video := output.next_path("", form.extension), sound, output.settings.metadata, check
            )
            return video, [video]
        output.delete_old_segments()
        output.segment_folder.mkdir(parents=True, exist_ok=True)
        request.encoding.join(segments, video := output.segment_folder / f"{item}{form.extension}", sound, {}, check)
        pictures, folder = self.folder / "pictures", output.next_path(extension="")
        shutil.rmtree(pictures, ignore_errors=True)
        pictures.mkdir()
        formats.write_pictures(segments, pictures, folder.name, sound, check)
        return video, sorted(pictures.rename(folder).iterdir())

    def save(self, began: float) -> Exported:
        self._progress.update(text="Saving the video")
        saved = [self._save(item) for item in self._items]
        shutil.rmtree(self.folder, ignore_errors=True)
        text = f"Exported {self._request.frames} frames in {time.monotonic() - began:.1f} s"
        self._progress.update(phase="done", text=text, notes=self._notes)
        return Exported(saved[0][0], [entry(path, "output") for _, paths in saved for path in paths])


def _as_request_error(error: WorkerError) -> RequestError:
    return error if isinstance(error, RequestError) else RequestError(str(error), "ran out of memory", None)


def run(request: ExportRequest) -> Exported:
    began = time.monotonic()
    with Progress(memory.throw_exception_if_processing_interrupted) as progress:
        export = _Export(request, progress)
        export.check_room()
        try:
            export.write_segments()
            return export.save(began)
        except OSError as error:
            raise OSError(f"{error} What is finished is in {export.folder}. Run again to go on from there.") from error
        finally:
            with contextlib.suppress(OSError):
                export.folder.rmdir()  # if it is empty
