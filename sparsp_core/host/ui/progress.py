"""A queue's progress: ComfyUI's own bar, the status event and rough previews of the blocks in flight."""

import time
from typing import Any

import comfy.utils
from torch import Tensor

from sparsp_core.host.engine.session import Session
from sparsp_core.host.ui.live import Live
from sparsp_core.host.ui.previews import Previewer
from sparsp_core.plan.windows import Plan

_SECONDS = 0.5


class Progress:
    def __init__(
        self, live: Live, session: Session, plan: Plan, steps: int, frames: int, fps: float, patcher: Any
    ) -> None:
        self._live, self._plan, self._steps, self._frames = live, plan, steps, frames
        self._previewer = Previewer(patcher)
        self._done = [0] * len(plan.blocks)
        self._fresh: dict[int, Tensor] = {}
        self._bar = comfy.utils.ProgressBar(steps * len(plan.blocks))
        self._shown = 0.0
        self._session, self._began, self._head_start = session, time.monotonic(), -1
        layout, seconds = session.layout, session.estimated_seconds
        self._live.update(
            phase="sampling",
            text=f"{layout.stages} x {layout.ranks} workers (stages x ranks), estimated {seconds:.0f} s",
            estimated_seconds=seconds,
            seconds_left=seconds,
            steps=self._steps,
            block_steps=list(self._done),
            frames=self._frames,
            fps=fps,
        )

    def step(self, block: int, steps: int, estimate: Tensor | None = None) -> None:
        self._done[block] = max(self._done[block], min(steps, self._steps))
        if estimate is not None:
            self._fresh[block] = estimate[:1, :, estimate.shape[2] // 2, None].clone()

    def show(self, now: bool = False) -> None:
        if not now and time.monotonic() - self._shown < _SECONDS:
            return
        self._shown = time.monotonic()
        done, total = sum(self._done), self._steps * len(self._done)
        if self._head_start < 0:  # what was given or resumed took no time
            self._head_start = done
        self._bar.update_absolute(done)
        for block, latent in self._fresh.items():
            self._live.preview(block, self._previewer.data_url(latent))
        self._fresh.clear()
        self._live.previews = {b: image for b, image in self._live.previews.items() if self._done[b] < self._steps}
        elapsed, share = self._shown - self._began, (done - self._head_start) / total
        # The estimate counts for a tenth of the run, and measured time takes over from it.
        whole = (elapsed + 0.1 * self._session.estimated_seconds) / (share + 0.1)
        self._live.update(
            block_steps=list(self._done),
            seconds_left=whole * (1 - done / total),
            frames_per_second=self._frames * share / max(elapsed, 1e-3),
            workers=self._session.workers(),
        )
