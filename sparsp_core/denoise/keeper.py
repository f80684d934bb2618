"""Decides what goes into the journal, so that its size follows the video's and not the number of steps."""

from collections.abc import Callable, Mapping

from torch import Tensor

from sparsp_core.denoise import checkpoint, resume
from sparsp_core.denoise.checkpoint import Checkpoint
from sparsp_core.denoise.journal import Journal
from sparsp_core.denoise.underway import Underway
from sparsp_core.plan.windows import Plan

LOG_LIMIT = 8  # times the size of the video's latents


class Keeper:
    """Passes are logged until the log is at its limit. From then on, checkpoints take its place.

    One is due when the passes since the last would have taken as many bytes as it did, so they write no more than
    the log would.
    """

    def __init__(
        self, journal: Journal, plan: Plan, latents: Tensor, underway: Mapping[int, Underway], checkpoints: bool
    ) -> None:
        self._journal, self._plan, self._underway = journal, plan, underway
        self._limit = LOG_LIMIT * latents.nbytes
        self.logging, self.checkpoints = True, checkpoints
        self._unlogged: tuple[int, int, Tensor] | None = None
        self._behind = self._checkpoint_bytes = 0

    def _can_checkpoint(self) -> bool:
        if not self.checkpoints:
            return False
        if any(block.sampler and block.sampler.tracker.blind for block in self._underway.values()):
            self._journal.note(
                "The sampler or a guidance patch computes outside PyTorch, so its state cannot be saved. "
                "The journal logs its steps instead, and may grow large."
            )
            return False
        return True

    def landed(self, window: int, call: int, prediction: Tensor) -> None:
        """It is written later, so that the workers do not wait for the disk."""
        self._unlogged = (window, call, prediction)

    def _log(self) -> None:
        if self._unlogged:
            size = self._unlogged[2].nbytes
            room = self.logging and (self._journal.pass_bytes + size <= self._limit or not self._can_checkpoint())
            self.logging = room and self._journal.save_pass(*self._unlogged)
            self._behind += 0 if self.logging else size
            self._unlogged = None

    def finished(self, block: int, latents: Tensor, calls: int) -> None:
        self._log()
        self._journal.save_block(block, latents, calls)

    def moved_on(self, done: int) -> None:
        if self.logging and done < len(self._plan.blocks):
            resume.forget_old_passes(self._journal, self._plan, done)

    def write(self, now: Callable[[], Checkpoint], leaving: bool = False) -> None:
        self._log()
        if self._behind and (leaving or self._behind >= self._checkpoint_bytes) and self._can_checkpoint():
            self._behind, self._checkpoint_bytes = 0, checkpoint.save(self._journal, self._plan, now())
