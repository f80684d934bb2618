"""Where a run's segments and videos go, in ComfyUI's folders."""

import functools
import re
import shutil
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import folder_paths

from sparsp_core import files, limits
from sparsp_core.errors import InputError
from sparsp_core.storage import room
from sparsp_core.video import aac, mp4
from sparsp_core.video.drafts import Draft
from sparsp_core.video.stream import Segment, Segments

_KEPT_RUNS = 8  # whose segments a client may still be fetching
_BITS_PER_PIXEL = 0.5  # assumed for a busy video at a crf of 19, and twice that for each 6 less
_NOT_IN_A_NAME = re.compile(r'[\x00-\x1f<>:"|?*]')


Writer = Callable[[Callable[[], Path]], Path]  # calls a function that writes a file


def at_once(write: Callable[[], Path]) -> Path:
    return write()


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    trim_latents: int = 0
    fps: float = 0
    filename_prefix: str = "video/SparSP"
    save_output: bool = True
    crf: int = 19
    keep_take: bool = True
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.fps and not 1 <= self.fps <= 240:
            raise InputError(f"fps is {self.fps}. Set it between 1 and 240, or to 0 for the model's own.")
        if not 0 <= self.crf <= 51:
            raise InputError(f"crf is {self.crf}. Set it between 0 (best) and 51.")
        limits.at_most(
            "The length of filename_prefix", len(self.filename_prefix.encode(errors="replace")), 200, "Shorten it."
        )
        parts, said = self.prefix.split("/"), f"filename_prefix is {self.filename_prefix!r}."
        if "%date:" in self.prefix:
            raise InputError(
                f"{said} Only the editor fills in %date:...%, and only when it is typed into this widget. "
                "Write %year%-%month%-%day% instead."
            )
        leaves = not parts[0] or any(part.strip(". ") == "" and part not in ("", ".") for part in parts)
        if leaves or parts[0][1:] == ":":
            raise InputError(f"{said} It must stay inside the output folder. Write something like video/clip.")
        if found := _NOT_IN_A_NAME.search(self.prefix):
            raise InputError(f"{said} A file's name cannot have {found[0]!r} in it. Write something like video/clip.")

    @property
    def prefix(self) -> str:
        prefix = self.filename_prefix.strip().replace("\\", "/")
        return f"{prefix}SparSP" if prefix.rpartition("/")[2] in ("", ".") and not prefix.startswith("/") else prefix


def entry(path: Path, kind: str) -> dict[str, str]:
    """A file as ComfyUI's /view names it."""
    subfolder = path.parent.relative_to(Path(folder_paths.get_directory_by_type(kind))).as_posix()
    return {"filename": path.name, "subfolder": "" if subfolder == "." else subfolder, "type": kind}


def journal_root() -> Path:
    return Path(folder_paths.get_user_directory(), "__sparsp", "journals")


class Output:
    """The folders and file names of one run's segments and videos."""

    def __init__(self, settings: OutputSettings, width: int, height: int) -> None:
        self.settings, self._size = settings, (width, height)
        self.kind = "output" if settings.save_output else "temp"
        self.folder = Path(folder_paths.get_directory_by_type(self.kind))
        try:
            self.folder = self.next_path().parent
        except Exception as error:  # ComfyUI raises a bare Exception
            if not (isinstance(error, OSError) and room.is_full(error)):  # which the check for room names
                raise InputError(f"filename_prefix {settings.filename_prefix!r} cannot be used: {error}") from error
        self.segment_folder = Path(folder_paths.get_temp_directory(), "sparsp_blocks", uuid.uuid4().hex[:12])

    def delete_old_segments(self) -> None:
        """Keep only the latest few runs' segments."""
        runs = sorted(self.segment_folder.parent.glob("*"), key=lambda path: -path.stat().st_mtime)
        for old in runs[_KEPT_RUNS - 1 :]:
            shutil.rmtree(old, ignore_errors=True)

    def check_writable(self) -> None:
        """Raises InputError if a video could not be saved, so that a run learns it before it samples."""
        for what, folder in ((self.kind, self.folder), ("temp", self.segment_folder.parent)):
            probe = folder / f".sparsp-{self.segment_folder.name}"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                probe.touch()
                files.discard(probe)
            except OSError as error:
                if room.is_full(error):
                    continue
                raise InputError(
                    f"The video could not be saved, because {folder} cannot be written ({error.strerror}). "
                    f"Let ComfyUI write there, or start it with another --{what}-directory."
                ) from error

    def estimated_bytes(self, frames: int) -> int:
        return round(frames * self._size[0] * self._size[1] * _BITS_PER_PIXEL / 8 * 2 ** ((19 - self.settings.crf) / 6))

    def next_path(self, suffix: str = "", extension: str = ".mp4") -> Path:
        root = folder_paths.get_directory_by_type(self.kind)
        folder, name, counter, *_ = folder_paths.get_save_image_path(self.settings.prefix + suffix, root, *self._size)
        Path(folder).mkdir(parents=True, exist_ok=True)
        while (path := Path(folder, f"{name}_{counter:05}_{extension}")).exists():
            counter += 1
        return path

    def save(self, final: Segments, fps: float, write: Writer, drafts: Sequence[Segment] = ()) -> list[Path]:
        """Joins the segments into one video for each batch item. One with `drafts` at its end says so in its name."""
        segments = [*final.written, *drafts]

        def join(batch: int) -> Path:
            own = [segment.path for segment in segments if segment.batch == batch]
            mp4.join(
                own,
                path := self.next_path("_draft" if drafts else ""),
                fps,
                self.settings.metadata,
                final.opening(batch),
            )
            return path

        return [write(functools.partial(join, batch)) for batch in sorted({segment.batch for segment in segments})]

    def save_with_drafts(
        self, final: Segments, drafts: Sequence[Draft], fps: float, check: Callable[[], None]
    ) -> list[Path]:
        """Saves videos of the final segments, followed by the drafts enlarged to the same size."""
        size = mp4.size_of(final.written[0].path) if final.written else self._size
        rate = final.sound.rate if final.sound else 0
        enlarged = [replace(draft, path=draft.path.with_stem(f"{draft.path.stem}_whole")) for draft in drafts]
        for draft, whole in zip(drafts, enlarged, strict=True):
            sound = aac.silence(range(draft.first_frame, draft.first_frame + draft.frames), fps, rate) if rate else None
            mp4.enlarge(draft.path, whole.path, draft.frames, size, fps, self.settings.crf, check, sound)
        return self.save(final, fps, at_once, enlarged)
