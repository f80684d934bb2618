"""A queue's progress: ComfyUI's own bar, the status event and rough previews of the blocks in flight."""

import time
from collections.abc import Sequence

import comfy.utils
from torch import Tensor

from sparsp_core.host.engine.session import Session
from sparsp_core.host.sampling.task import Task
from sparsp_core.host.ui.live import Live
from sparsp_core.host.ui.pace import Pace
from sparsp_core.host.ui.previews import Previewer

_SECONDS = 0.5


class Progress:
    """`frames` has each block's frames in the video."""

    def __init__(self, live: Live, session: Session, task: Task, frames: Sequence[int]) -> None:
        self._live, self._session, self._steps, self._frames = live, session, max(1, task.recipe.steps), sum(frames)
        self._previewer = Previewer(task.models[0].patcher)
        self._done, self._trimmed = [0] * len(frames), frames.count(0)
        self._fresh: dict[int, Tensor] = {}
        self._decoding_steps = 0 if task.no_video else max(1, self._steps // 4)  # a block's, on the bar
        self._bar = comfy.utils.ProgressBar((self._steps + self._decoding_steps) * len(frames))
        self._began, self._shown = time.monotonic(), 0.0
        layout, seconds = session.layout, session.estimated_seconds
        self._pace = Pace(self._steps, task.calls, [0] * len(frames) if task.no_video else frames, seconds)
        self._live.update(
            phase="sampling",
            text=f"Sampling on {layout.stages} x {layout.ranks} workers (stages x ranks)",
            estimated_seconds=seconds,
            seconds_left=seconds,
            steps=self._steps,
            block_steps=list(self._done),
            trimmed_blocks=self._trimmed,
            frames=self._frames,
            fps=task.fps,
            batch_size=len(task.recipe.samples),
            no_video=task.no_video,
            sound=task.audio_vae is not None,
        )

    def step(self, block: int, steps: int, estimate: Tensor | None = None) -> None:
        self._done[block] = max(self._done[block], min(steps, self._steps))
        if estimate is not None:
            self._fresh[block] = estimate[:1, :, estimate.shape[2] // 2, None].clone()

    def show(self, segments: int, now: bool = False) -> None:
        """`segments` is how many blocks have their final frames."""
        if not now and time.monotonic() - self._shown < _SECONDS:
            return
        self._shown, written, live = time.monotonic(), self._trimmed + segments, self._live
        self._bar.update_absolute(sum(self._done) + self._decoding_steps * written)
        for block, latent in self._fresh.items():
            live.preview(block, self._previewer.data_url(latent))
        self._fresh.clear()
        live.previews = {block: image for block, image in live.previews.items() if block >= written}
        self._pace.see(self._shown - self._began, self._done, written, live.stopping)
        whole = None if live.stopping else self._pace.whole_seconds
        live.update(
            block_steps=list(self._done),
            seconds_left=self._pace.seconds_left,
            frames_per_second=self._frames / whole if whole else live.state.get("frames_per_second", 0.0),
            workers=self._session.workers(),
        )
