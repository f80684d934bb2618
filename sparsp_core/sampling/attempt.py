"""One session's part in a run: it samples the shots that have its models, and decodes what is finished, in order."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from sparsp_core.blocks import scheduler
from sparsp_core.blocks.queue import BlockQueue
from sparsp_core.engine.decoding.streaming import StreamingVae
from sparsp_core.engine.request import Workload
from sparsp_core.engine.session import Session
from sparsp_core.planner.schedule import Schedule, passes_in_flight
from sparsp_core.pool.model_requests import Decode
from sparsp_core.sampling.denoiser import PoolDenoiser
from sparsp_core.sampling.film import Film, Shot
from sparsp_core.sampling.output_buffer import OutputBuffer
from sparsp_core.sampling.steps import StepProgress
from sparsp_core.ui.progress import StreamProgress
from sparsp_core.video.stream import FrameSource, SceneDecoders, Stream

_DECODING = "Decoding the finished blocks"


def _with_length(vae: StreamingVae, scene: Sequence[Shot]) -> StreamingVae:
    batch, channels, _, *size = vae.shape
    return dataclasses.replace(vae, shape=torch.Size([batch, channels, scene[-1].origin + scene[-1].job.length, *size]))


class ShotGroup:
    """Shots that one session can sample, as `chains` that are independent. Those `to_sample` all have the same models.

    Shots take turns if a patch wraps their sampling or they have a feature cache, since each has one at a time.
    """

    def __init__(self, film: Film) -> None:
        self.shots, self.to_sample = list[Shot](), list[Shot]()
        for shot in (shot for shot in film.shots if not shot.sampled):
            if shot.previous and not shot.previous.sampled and shot.previous not in self.shots:
                continue
            if shot.journalled:
                self.shots.append(shot)
            elif not self.to_sample or shot.job.request.models == self.to_sample[0].job.request.models:
                self.shots.append(shot)
                self.to_sample.append(shot)
        jobs = [shot.job for shot in self.to_sample] or [film.lead]
        self.lead = max(jobs, key=lambda job: (job.grid.tokens, job.passes))
        self.in_turn = any(job.plan.lookahead(0) for job in jobs) or any(
            model.patches.wrapped for model in self.lead.request.models
        )
        self.chains = [own for scene in film.scenes if (own := [shot for shot in scene if shot in self.shots])]
        load, busy = self.lead.workload(), sum(any(shot in self.to_sample for shot in own) for own in self.chains)
        repeats = sum(job.passes * job.grid.tokens for job in jobs) / max(1, self.lead.passes * self.lead.grid.tokens)
        work = dataclasses.replace(load.work, side_by_side=1 if self.in_turn else max(1, busy), repeats=repeats or 1)
        longest = max(film.scenes, key=lambda scene: scene[-1].origin + scene[-1].job.length)
        self.workload: Workload = dataclasses.replace(load, work=work, vae=load.vae and _with_length(load.vae, longest))


@dataclasses.dataclass
class Counts:
    """What a run has done in all its sessions. `answered` says whether a model call has come back from the workers."""

    passes: int = 0
    resumed: dict[Shot, int] = dataclasses.field(default_factory=dict)
    answered: bool = False


class Attempt:
    """Samples and decodes in one session. Unfinished shots and scenes start over, helped by the journals."""

    def __init__(
        self,
        film: Film,
        group: ShotGroup,
        buffer: OutputBuffer,
        progress: StreamProgress,
        counts: Counts,
        session: Session,
    ) -> None:
        self._film, self._group, self._buffer, self._progress = film, group, buffer, progress
        self._counts, self._session = counts, session
        for shot in group.to_sample if (choice := session.plan.timed_choice) else ():
            shot.journal.choice("attention", str(choice), released="sparse")
        progress.may_stop = True
        self._steps = StepProgress(progress, session, film.lead, [len(span) for span in buffer.spans], buffer.cuts)
        self._passed = {shot: shot.done * shot.sampled for shot in film.shots}  # the blocks that are ready in this one
        for number, block in enumerate(buffer.blocks):
            self._steps.step(number, film.lead.request.steps * block.shot.sampled)
        scene = buffer.blocks[min(buffer.trimmed + buffer.segments.begun, len(buffer.blocks) - 1)].scene
        self._next = next(n for n, block in enumerate(buffer.blocks) if block.scene == scene and block.frames)
        self._stream = group.workload.vae and Stream(
            buffer.segments,
            SceneDecoders(self._decoders(group.workload.vae, scene)),
            film.first.request.video.frames,
            session.pool.wake,
            lambda: progress.stopping_decoder,
            (self._next - buffer.trimmed, buffer.cuts[scene]),
        )

    def _decoders(self, vae: StreamingVae, first: int) -> Iterator[FrameSource]:
        handle, plan, note = self._session.handle, self._session.plan, self._film.journals[0].note
        for scene in range(first, len(self._film.scenes)):
            on_nan = functools.partial(self._buffer.nan_in_frame, scene)
            yield _with_length(vae, self._film.scenes[scene]).decoder(
                handle, plan.layout, plan.work.decoding, note, on_nan
            )

    def _decode_ready(self) -> None:
        blocks = self._buffer.blocks
        while self._stream and self._next < len(blocks):
            if (block := blocks[self._next]).index >= self._passed[block.shot]:
                return
            self._progress.check()
            self._next += 1
            if self._next == len(blocks):  # now, since a decoder in this process keeps it waiting
                self._progress.update(phase="decoding", text=_DECODING)
            self._stream.add(block.picture, last=self._next == len(blocks) or blocks[self._next].scene != block.scene)

    def _stepped(self, shot: Shot, index: int, steps: int, estimate: torch.Tensor | None) -> None:
        self._counts.answered |= estimate is not None
        if (number := self._buffer.numbers.get((shot, index))) is not None:
            self._steps.step(number, steps, estimate)
            self._buffer.predicted(number, steps, estimate)

    def _finished(self, shot: Shot, index: int) -> None:
        shot.finish(index)
        self._buffer.finished(shot, index)
        self._passed[shot] = shot.final_blocks(index + 1)
        if (number := self._buffer.numbers.get((shot, index))) is not None:
            self._steps.step(number, max(1, self._film.lead.request.steps))
        self._decode_ready()

    def _wait(self) -> None:
        self._steps.show(self._buffer.final)
        self._buffer.drafts.pump(self._buffer.final, self._session.estimated_seconds)
        self._session.pool.pump()
        if self._stream:
            self._stream.pump()

    @contextlib.contextmanager
    def _queue(self, shot: Shot) -> Iterator[BlockQueue]:
        job, session = shot.job, self._session
        shot.begin()
        schedule = Schedule(job.plan, session.layout.stages)
        if self._stream and shot is self._film.shots[0]:
            schedule.hurry_first_block(job.calls)
        denoiser = PoolDenoiser(job, shot.rows, session, shot.journal, functools.partial(self._stepped, shot))
        stateful = job.calls * any(model.patches.wrapped for model in job.request.models)
        queue = BlockQueue(
            job.plan,
            schedule,
            denoiser,
            shot.journal,
            shot.rows,
            functools.partial(self._finished, shot),
            job.streams,
            stateful,
        )
        try:
            with queue.running():
                yield queue
            denoiser.finish()
        finally:
            denoiser.close(complete=queue.share_done == 1)
            self._counts.passes += queue.passes - denoiser.spared
            self._counts.resumed[shot] = queue.resumed
        if shot.sampled:
            shot.journal.keep_only_blocks()

    def _sample(self, stopping: Callable[[], bool]) -> None:
        def task(shot: Shot) -> scheduler.Task:
            return scheduler.Task(functools.partial(self._queue, shot), max(1, shot.job.passes), shot.job.grid.tokens)

        for shot in self._group.shots:
            for index in range(shot.done, 0 if shot.job.request.steps else len(shot.job.plan.blocks)):
                self._finished(shot, index)
        chains = [[task(shot) for shot in chain if not shot.sampled] for chain in self._group.chains]
        chains = [list(itertools.chain(*chains))] if self._group.in_turn else chains
        layout, dispatcher = self._session.layout, self._session.dispatcher
        most = layout.lanes * passes_in_flight(layout.stages) if len(chains) > 1 else math.inf
        scheduler.run(chains, self._wait, stopping, most, functools.partial(setattr, dispatcher, "shots"))
        self._session.pool.void(spare=Decode)  # after a Stop, model calls are still on their way

    def run(self, stopping: Callable[[], bool]) -> None:
        buffer, progress = self._buffer, self._progress
        self._decode_ready()
        if not (stopping() or buffer.sampled):
            self._sample(stopping)
        if not (stopping() or buffer.sampled):  # other models are next
            while self._stream and not self._stream.idle:
                self._wait()
            return
        if self._stream and buffer.done > buffer.trimmed:
            progress.update(phase="decoding", text=_DECODING)
        self._passed = {shot: shot.done for shot in self._film.shots}  # also those that an earlier session finished
        self._decode_ready()
        self._steps.show(buffer.final, now=True)
        if self._stream:
            self._stream.drain(self._wait)
        progress.may_stop = False
        if progress.stopping_decoder:
            self._session.pool.void()
        self._steps.show(buffer.final, now=True)
