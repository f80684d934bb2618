"""A sampler node's run from start to end: plan, queue, stream and report, and what is kept when it goes wrong."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import comfy.model_base
import comfy.model_management as memory
import comfy.model_patcher
import torch

from sparsp_core import limits
from sparsp_core.attention.settings import AttentionSettings
from sparsp_core.denoise.block_queue import BlockQueue, NotFiniteError
from sparsp_core.denoise.fingerprint import fingerprint
from sparsp_core.denoise.journal import Journal
from sparsp_core.denoise.noise import Noise
from sparsp_core.denoise.timeline import FPS_KEY
from sparsp_core.errors import InputError, WorkerError, WorkerLostError
from sparsp_core.host import conditioning, decoders, live, patches, pooled_model, pools, samplers, weights
from sparsp_core.host.denoiser import Inputs, PoolDenoiser
from sparsp_core.host.output import Output, OutputSettings, entry, journal_root
from sparsp_core.host.progress import Progress
from sparsp_core.host.recipe import Latent, Recipe
from sparsp_core.host.session import Session
from sparsp_core.plan.blocks import BlockSettings
from sparsp_core.plan.schedule import Schedule
from sparsp_core.plan.windows import plan_windows
from sparsp_core.plan.work import Work
from sparsp_core.pool.settings import PoolSettings
from sparsp_core.video.stream import Stream

# Raise it whenever the same inputs come to give other latents, so that no run resumes from stale blocks.
_METHOD = 1


@dataclass(frozen=True, kw_only=True)
class Result:
    """`no_video` is the reason why there are no `videos`."""

    latent: Latent
    videos: list[Path]
    entries: list[dict[str, str]]
    no_video: str
    report: dict[str, Any]


class Run:
    """Making one checks every input. No worker starts before `finish`."""

    def __init__(
        self,
        recipe: Recipe,
        output: OutputSettings,
        vae: Any = None,
        pool: PoolSettings | None = None,
        blocks: BlockSettings | None = None,
        attention: AttentionSettings | None = None,
    ) -> None:
        self._began, self.recipe, self.vae = time.monotonic(), recipe, vae
        self.models = [expert.model for expert in recipe.experts]
        first, video, shape = self.models[0], recipe.video, recipe.samples.shape
        choice = pooled_model.chosen(first.patcher, pool, attention)
        self.pool, self.attention = choice.pool, choice.attention.resolve(first.family.published(len(self.models)))
        given = 0 if recipe.beginning is None else recipe.beginning.shape[2]
        settings = (blocks or BlockSettings()).resolve(
            latents=shape[2],
            trained=video.trained_latents,
            from_image=conditioning.starts_from_image(recipe) or output.trim_latents > 0,
            can_cache=video.can_cache,
        )
        self.plan = plan_windows(settings, shape[2], given)
        longest = max(len(window.latents) for window in self.plan.windows)
        self.grid = first.family.grid({"x": torch.empty((*shape[:2], longest, *shape[3:]), device="meta")})
        self.fps = float(
            output.fps or recipe.latent.get(FPS_KEY) or recipe.positive[0][1].get("frame_rate") or video.fps
        )
        self.no_video = ""
        if vae is None:
            self.no_video = "No vae is connected to the SparSP sampler, so it made no video."
        elif not recipe.ends_clean:
            self.no_video = "The sigmas stop above zero, so the latents are still noisy and were not decoded."
        self._check(output)
        self.questions = samplers.rehearse(recipe, not self.plan.whole) if recipe.steps else []
        self.output = Output(output, *(cells * video.pixels_per_cell for cells in (shape[4], shape[3])))

    def _check(self, output: OutputSettings) -> None:
        recipe, (_, channels, latents, *_) = self.recipe, self.recipe.samples.shape
        limits.at_most(
            "The number of tokens in a window", self.grid.tokens, limits.WINDOW_TOKENS, "Use smaller blocks."
        )
        for model in self.models:
            patches.check_for_queue(model.patcher, model.socket, not self.plan.whole)
        conditioning.check(recipe, self.plan)
        if not 0 <= output.trim_latents < latents:
            raise InputError(f"trim_latents is {output.trim_latents}, but there are {latents} latents. Set it lower.")
        if self.vae is not None and (self.vae.latent_channels, self.vae.latent_dim) != (channels, 3):
            raise InputError(
                f"vae is not a video VAE for this model's {channels} latent channels. Load the model's own."
            )
        if not recipe.ends_clean and self.plan.settings.context_mode == "chain" and len(self.plan.windows) > 1:
            raise InputError(
                "context_mode is chain, which needs finished blocks, but sigmas stop above zero. Use blend."
            )
        pooled_model.check_layout(self.models[0], self.pool)

    def _prepare(self) -> None:
        """Draw the noise, and find the journal of this very job."""
        recipe, samples = self.recipe, self.recipe.samples
        self.latents = torch.empty(samples.shape) if recipe.steps else samples.float().cpu().clone()
        if recipe.beginning is not None:
            self.latents[:, :, : recipe.beginning.shape[2]] = recipe.beginning
        noise = Noise(
            self.plan,
            recipe.sampling.seed,
            lambda n: recipe.sampling.noise({**recipe.latent, "samples": samples[:, :, :n]}),
        )
        sigmas = [float(sigma) for expert in recipe.experts for sigma in expert.sigmas[:-1]]
        dense = self.attention.dense_count(recipe.steps)
        self.inputs = Inputs(
            recipe=recipe,
            plan=self.plan,
            noise=noise,
            random_state=torch.get_rng_state(),
            cutter=conditioning.Cutter(recipe, self.plan, self.fps, self.latents),
            sparse_from=sigmas[dense] * (1 + 1e-5) if dense < recipe.steps else -1,
        )
        self.live.say("Reading the weights, to find this job's journal")
        experts = [
            (weights.digest(p), e.model.blueprint, p.object_patches, p.model_options, e.sigmas, e.cfg)
            for e in recipe.experts
            for p in [e.model.patcher]
        ]
        sampling = (recipe.sampling.sampler, recipe.sampling.seed, noise.order, noise.pool)
        content = (recipe.positive, recipe.negative, recipe.latent, recipe.beginning, self.fps)
        job = (_METHOD, experts, sampling, content, self.plan.settings, self.attention)
        self.journal = Journal(
            journal_root(), fingerprint(job, (comfy.model_patcher.ModelPatcher, comfy.model_base.BaseModel))
        )
        self.journal.trim_others()

    def _work(self, session: Session) -> Work:
        recipe, shape = self.recipe, self.recipe.samples.shape
        facts = [model.facts(recipe.positive[0][0].shape[1]) for model in self.models]
        sparsity = self.attention.sparsity(self.grid, recipe.steps)
        dense_calls = sum(float(question.sigma[0]) > self.inputs.sparse_from for question in self.questions)
        return Work(
            network=max(facts, key=lambda network: sum(network.layer_bytes)),
            plan=self.plan,
            area=self.grid.area,
            jobs=tuple(shape[0] * sum(question.branches) for question in self.questions) or (1,),
            switch=next((call for call, question in enumerate(self.questions) if question.expert), None),
            sparsity=sparsity and dataclasses.replace(sparsity, dense_calls=dense_calls),
            decoding=None if self.no_video else decoders.needs(self.vae, shape, self.grid.latents, session),
        )

    def _finished(self, block: int) -> None:
        self.done = block + 1
        self.progress.step(block, self.recipe.steps)
        span = self.plan.blocks[block]
        start = max(span.start, self.output.settings.trim_latents)
        if not self.no_video and start < span.stop:
            self.stream.add(self.latents[:, :, start : span.stop], last=self.done == len(self.plan.blocks))

    def _sample(self, session: Session, wait: Callable[[], None]) -> None:
        if not self.recipe.steps:
            for block in range(len(self.plan.blocks)):
                self._finished(block)
            return
        schedule = Schedule(self.plan, session.layout.stages, session.layout.swap_group)
        denoiser = PoolDenoiser(self.inputs, session.dispatcher, self.progress.step)
        queue = BlockQueue(self.plan, schedule, denoiser, self.journal, self.latents, self._finished)
        try:
            queue.run(wait)
        finally:
            self.passes += queue.passes
            self.resumed = queue.resumed

    def _attempt(self) -> dict[str, Any]:
        with pools.borrow(self.pool, self.live.say, self.live.check) as warm:
            session = Session(warm, self.pool, self.models, self.live.say)
            session.plan(self._work(session))
            decoder = None if self.no_video else decoders.decoder_for(self.vae, self.recipe.video, session)
            session.load(self.attention)
            if decoder:
                self.stream.start(decoder, session.pool.wake)
            self.progress.begin(session, self.fps)

            def wait() -> None:
                self.progress.show()
                session.pool.pump()
                if decoder:
                    self.stream.pump()

            try:
                self._sample(session, wait)
            except live.Stopped:
                session.pool.void(spare="decode")
            self.live.update(phase="decoding", text="Decoding the last blocks")
            self.live.stop_wanted = False
            if decoder:
                self.stream.end()
                while self.stream.busy:
                    wait()
            self.progress.show(now=True)
            return session.finish()

    def _attempts(self) -> dict[str, Any]:
        try:
            return self._attempt()
        except WorkerLostError as error:
            logging.warning("SparSP: %s\nStarting the workers again.", error)
            self.live.update(phase="starting", text="A worker was lost. Starting the workers again.")
            lost = str(error).splitlines()[0]
        report = self._attempt()
        report["notes"].append(f"The workers were started again. {lost}")
        return report

    def _salvage(self) -> str:
        """Save the segments that exist, and say what is safe."""
        self.stream.close()
        text = ""
        with contextlib.suppress(OSError, av.FFmpegError):
            if videos := self.output.save(self.stream.segments, self.fps):
                self.live.update(videos=[entry(path, self.output.kind) for path in videos])
                text = f" The video so far is {videos[0]}."
        if self.journal.folder.is_dir():
            text += (
                f" The latents so far ({self.done} of {len(self.plan.blocks)} blocks finished) are safe in "
                f"{self.journal.folder}. Queue the same job again to go on; the devices, vae and output may differ."
            )
        logging.info("SparSP: the run did not finish.%s", text)
        return text

    def finish(self) -> Result:
        recipe, interrupt = self.recipe, memory.throw_exception_if_processing_interrupted
        self.done = self.passes = self.resumed = 0
        with live.Live(interrupt, stoppable=True, workflow=self.output.settings.workflow_id) as self.live:
            self._prepare()
            frames = recipe.video.frames(recipe.samples.shape[2] - self.output.settings.trim_latents)
            self.progress = Progress(self.live, self.plan, max(1, recipe.steps), frames, self.models[0].patcher)
            self.stream = Stream(
                self.output.segment_folder, self.fps, self.output.settings.crf, recipe.video.frames, self.live.segment
            )
            try:
                report = self._attempts()
                if not self.done:
                    raise memory.InterruptProcessingException
                self.stream.close()
                videos = self.output.save(self.stream.segments, self.fps)
            except BaseException as error:
                safe = self._salvage()
                if isinstance(error, memory.InterruptProcessingException | InputError) or not isinstance(
                    error, Exception
                ):
                    raise
                kind = type(error) if isinstance(error, WorkerError | NotFiniteError) else RuntimeError
                raise kind(f"{error}{safe}") from error
            return self._result(report, videos)

    def _result(self, pool_report: dict[str, Any], videos: list[Path]) -> Result:
        whole, latents = self.done == len(self.plan.blocks), self.plan.blocks[self.done - 1].stop
        if whole:
            self.journal.remove()
        else:
            live.stops[live.current_node()] += 1
        settings = {
            **dataclasses.asdict(self.plan.settings),
            "attention": self.attention.to_json(),
            "steps": self.recipe.steps,
            "switch_step": len(self.recipe.experts[0].sigmas) - 1 if len(self.models) > 1 else None,
            "fps": self.fps,
            "dtype": str(self.models[0].dtype).removeprefix("torch."),
        }
        report = {
            "version": 1,
            "seconds": round(time.monotonic() - self._began, 3),
            "complete": whole,
            "settings": settings,
            "blocks": len(self.plan.blocks),
            "finished_blocks": self.done,
            "resumed_blocks": self.resumed,
            "window_passes": self.passes,
            **pool_report,
        }
        entries = [entry(path, self.output.kind) for path in videos]
        self.live.update(videos=entries)
        self.live.report(report, "done" if whole else "stopped")
        latent = {key: value for key, value in self.recipe.latent.items() if whole or key != "noise_mask"}
        latent["samples"] = self.latents[:, :, :latents].to(memory.intermediate_device(), copy=not whole)
        no_video = self.no_video or ("" if videos else "The run was stopped before any frame was finished.")
        return Result(latent=latent, videos=videos, entries=entries, no_video=no_video, report=report)
