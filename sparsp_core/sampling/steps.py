"""A queue's progress: ComfyUI's own bar, the status event and rough previews of the blocks in flight."""

import time
from collections.abc import Sequence

import comfy.utils
from torch import Tensor

from sparsp_core.engine.session import Session
from sparsp_core.sampling.job import VideoJob
from sparsp_core.ui.eta import Eta
from sparsp_core.ui.previewers import Previewer
from sparsp_core.ui.progress import StreamProgress

_SECONDS = 0.5


class StepProgress:
    """Shows the steps, previews and time left of a session. `frames` has each block's frames in the video."""

    def __init__(
        self, progress: StreamProgress, session: Session, job: VideoJob, frames: Sequence[int], cuts: Sequence[int]
    ) -> None:
        self._progress, self._session, self._steps, self._frames = (
            progress,
            session,
            max(1, job.request.steps),
            sum(frames),
        )
        self._previewer = Previewer(job.request.models[0].patcher)
        self._done, self._trimmed = [0] * len(frames), frames.count(0)
        self._fresh: dict[int, Tensor] = {}
        self._decoding_steps = 0 if job.no_video else max(1, self._steps // 4)  # a block's, on the bar
        self._bar = comfy.utils.ProgressBar((self._steps + self._decoding_steps) * len(frames))
        self._began, self._shown = time.monotonic(), 0.0
        layout, seconds = session.layout, session.estimated_seconds
        self._eta = Eta(self._steps, job.calls, [0] * len(frames) if job.no_video else frames, seconds)
        self._progress.update(
            phase="sampling",
            text=f"Sampling on {layout.stages} x {layout.ranks} workers (stages x ranks)",
            estimated_seconds=seconds,
            seconds_left=seconds,
            steps=self._steps,
            block_steps=list(self._done),
            trimmed_blocks=self._trimmed,
            frames=self._frames,
            cuts=list(cuts[1:]),
            fps=job.fps,
            batch_size=len(job.request.samples),
            no_video=job.no_video,
            sound=job.request.audio_vae is not None,
        )

    def step(self, block: int, steps: int, estimate: Tensor | None = None) -> None:
        self._done[block] = max(self._done[block], min(steps, self._steps))
        if estimate is not None:
            self._fresh[block] = estimate[:1, :, estimate.shape[2] // 2, None].clone()

    def show(self, segments: int, now: bool = False) -> None:
        """Sends the progress, if it is due or wanted `now`. `segments` is how many blocks have their final frames."""
        if not now and time.monotonic() - self._shown < _SECONDS:
            return
        self._shown, written, progress = time.monotonic(), self._trimmed + segments, self._progress
        self._bar.update_absolute(sum(self._done) + self._decoding_steps * written)
        for block, latent in self._fresh.items():
            progress.preview(block, self._previewer.data_url(latent))
        self._fresh.clear()
        progress.previews = {block: image for block, image in progress.previews.items() if block >= written}
        self._eta.see(self._shown - self._began, self._done, written, progress.stopping)
        whole = None if progress.stopping else self._eta.whole_seconds
        progress.update(
            block_steps=list(self._done),
            seconds_left=self._eta.seconds_left,
            frames_per_second=self._frames / whole if whole else progress.state.get("frames_per_second", 0.0),
            workers=self._session.workers(),
        )
