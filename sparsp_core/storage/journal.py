"""What a run has done so far, on disk: its finished blocks, and a log of passes or a checkpoint for the others.

docs/contributing/formats.md gives the format.
"""

import contextlib
import errno
import logging
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from sparsp_core import files
from sparsp_core.storage import journal_files
from sparsp_core.storage.journal_files import Entry

_PASS = re.compile(r"pass-([0-9]+)-([0-9]+)\.safetensors")
_OUTPUT = re.compile(r"output-([0-9]+)-([0-9]+)-([0-9]+)\.safetensors")


class Journal:
    """The files from which a job can be resumed.

    A file that is missing, torn or not ours reads as None. One that cannot be written is left out, with a note. A
    finished block is kept in memory then, and tried again. All other files leave `spared_bytes` of the disk free.
    """

    def __init__(self, root: Path, job: str) -> None:
        self.folder = root / job[:32]
        self.notes: list[str] = []
        self.on_note: Callable[[str], None] = lambda _: None
        self.complete = True  # nothing was left out
        self.spared_bytes = 0
        self._unwritten: dict[int, Entry] = {}
        self._denoised: dict[int, Tensor] = {}
        self._passes: dict[tuple[int, int], int] = {}  # their sizes, by window and call
        self._outputs: dict[tuple[int, ...], int] = {}  # the same, and by the network's calls in that pass
        self.begun, self._generation = False, 0
        with contextlib.suppress(OSError):
            for path in self.folder.glob("*.safetensors"):
                self.begun |= path.stem != "choices"
                if name := _PASS.fullmatch(path.name):
                    self._passes[int(name[1]), int(name[2])] = path.stat().st_size
                elif name := _OUTPUT.fullmatch(path.name):
                    self._outputs[tuple(map(int, name.groups()))] = path.stat().st_size
        self._stored_choices = self._read_choices()
        self._choices = dict(self._stored_choices)

    def note(self, text: str) -> None:
        if text not in self.notes:
            logging.warning("SparSP: %s", text)
            self.notes.append(text)
            self.on_note(text)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def _put(self, name: str, entry: Entry, durable: bool) -> None:
        files.make_private(self.folder.parent, self.folder)
        if self._choices != self._stored_choices:
            journal_files.write(self._path("choices"), Entry({}, {"choices": self._choices}), durable=True)
            self._stored_choices = dict(self._choices)
        journal_files.write(self._path(name), entry, durable)
        self.begun = True

    def write_blocks(self) -> None:
        """Writes the finished blocks that are still only in memory, or raises OSError."""
        for block, entry in list(self._unwritten.items()):
            self._put(f"block-{block}", entry, durable=True)
            del self._unwritten[block]

    def _failed(self, error: OSError) -> None:
        if self.complete:
            self.note(
                f"The journal in {self.folder} could not be written ({error.strerror or error}). The run goes on, "
                "but may have to start over if it is stopped. Make room on that disk, or let ComfyUI write there."
            )
        self.complete = False

    def _write(self, name: str, entry: Entry, durable: bool = True) -> bool:
        try:
            self.write_blocks()
            if self.folder.is_dir() and shutil.disk_usage(self.folder).free < entry.nbytes + self.spared_bytes:
                raise OSError(errno.ENOSPC, "The disk is nearly full")
            self._put(name, entry, durable)
        except OSError as error:
            self._failed(error)
            return False
        return True

    def _unlink(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            path.unlink()

    def _read_choices(self) -> dict[str, str]:
        entry = journal_files.read(self._path("choices"), 2)
        if entry is None and self.begun and self._path("choices").exists():
            self.note(f"The journal in {self.folder} is damaged, so the job starts over.")
            self.remove()
        return entry.facts["choices"] if entry and self.begun else {}

    def kept(self, name: str, released: str) -> str | None:
        """The value of a choice that the job began with, or None if it has not begun."""
        return self._stored_choices.get(name, released) if self.begun else None

    def choice(self, name: str, made: str, released: str) -> str:
        """The value to use for a choice that is `made` at run time, and that a resumed run must keep.

        `released` is what a journal that does not name this choice was computed with.
        """
        if (kept := self.kept(name, released)) is not None:
            return kept
        self._choices[name] = made
        return made

    def attach_denoised(self, block: int, estimate: Tensor) -> None:
        """Keeps the model's last estimate of a block, which is then saved in one file with it."""
        self._denoised[block] = estimate

    def save_block(self, block: int, latents: Tensor, calls: int) -> None:
        denoised = {"denoised": self._denoised.pop(block)} if block in self._denoised else {}
        self._unwritten[block] = Entry({"latents": latents.cpu(), **denoised}, {"calls": calls}, 1 + len(denoised))
        try:
            self.write_blocks()
        except OSError as error:
            self._failed(error)

    def block(self, block: int, name: str = "latents") -> tuple[Tensor, int] | None:
        """Returns a finished block's latents or "denoised" ones, and how often its sampler called the model."""
        path = self._path(f"block-{block}")
        entry = self._unwritten.get(block) or journal_files.read(path, 1) or journal_files.read(path, 2)
        return (entry.tensors[name], entry.facts["calls"]) if entry else None

    @property
    def pass_bytes(self) -> int:
        return sum(self._passes.values())

    def save_pass(self, window: int, call: int, prediction: Tensor) -> bool:
        if saved := self._write(f"pass-{window}-{call}", Entry({"latents": prediction}, {"calls": 0}, 1), False):
            self._passes[window, call] = prediction.nbytes
        return saved

    def has_pass(self, window: int, call: int) -> bool:
        return (window, call) in self._passes

    @property
    def output_bytes(self) -> int:
        return sum(self._outputs.values())

    def save_output(self, window: int, call: int, number: int, output: Tensor | list[Tensor]) -> None:
        """Logs what the network returned to a patch that wraps it."""
        streams = dict(enumerate([output] if isinstance(output, Tensor) else output))
        entry = Entry({str(index): each for index, each in streams.items()}, {"list": isinstance(output, list)})
        if self._write(f"output-{window}-{call}-{number}", entry, False):
            self._outputs[window, call, number] = entry.nbytes

    def output(self, window: int, call: int, number: int) -> Tensor | list[Tensor] | None:
        logged = (window, call, number) in self._outputs
        if not (entry := logged and journal_files.read(self._path(f"output-{window}-{call}-{number}"), 2)):
            return None
        streams = [entry.tensors[str(index)] for index in range(len(entry.tensors))]
        return streams if entry.facts["list"] else streams[0]

    def prediction(self, window: int, call: int) -> Tensor | None:
        entry = journal_files.read(self._path(f"pass-{window}-{call}"), 1) if (window, call) in self._passes else None
        return entry.tensors["latents"] if entry else None

    def forget_passes(self, unneeded: Callable[[int], bool]) -> None:
        for window, call in [entry for entry in self._passes if unneeded(entry[0])]:
            del self._passes[window, call]
            self._unlink(self._path(f"pass-{window}-{call}"))
        for place in [entry for entry in self._outputs if unneeded(entry[0])]:
            del self._outputs[place]
            self._unlink(self._path("-".join(map(str, ("output", *place)))))

    def save_checkpoint(self, blocks: Mapping[int, Entry], facts: Mapping[str, Any]) -> None:
        """Writes a checkpoint. The passes and the previous checkpoint are deleted only once this one is whole."""
        generation = self._generation + 1
        listing = Entry({}, {**facts, "generation": generation, "blocks": list(blocks)})
        written = (self._write(f"state-{generation}-{block}", entry) for block, entry in blocks.items())
        if all(written) and self._write("checkpoint", listing):
            self._generation = generation
            self.forget_passes(lambda _: True)
        self._keep_states_of(self._generation)

    def _keep_states_of(self, generation: int | None) -> None:
        with contextlib.suppress(OSError):
            for path in list(self.folder.glob("state-*")):
                if not path.name.startswith(f"state-{generation}-"):
                    self._unlink(path)

    def checkpoint(self) -> dict[str, Any] | None:
        """Returns the checkpoint's facts, among them the `blocks` that it holds, or None."""
        if entry := journal_files.read(self._path("checkpoint"), 2):
            self._generation = entry.facts["generation"]
        return entry.facts if entry else None

    def checkpoint_block(self, block: int) -> Entry | None:
        return journal_files.read(self._path(f"state-{self._generation}-{block}"), 2)

    def forget_checkpoint(self) -> None:
        self._unlink(self._path("checkpoint"))
        self._keep_states_of(None)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self._passes, self._outputs, self._stored_choices, self.begun = {}, {}, {}, False

    def keep_only_blocks(self) -> None:
        """Deletes passes and checkpoints once all blocks are finished, which may make room for the unwritten blocks."""
        self.forget_passes(lambda _: True)
        self.forget_checkpoint()
        with contextlib.suppress(OSError):
            self.write_blocks()
            self.complete = True
