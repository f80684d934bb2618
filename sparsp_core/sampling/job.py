"""A sampler's request with every automatic choice made: its windows, its noise and its sampler's calls."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from sparsp_core.blocks import timeline
from sparsp_core.blocks.noise import Noise
from sparsp_core.blocks.streams import WithSound
from sparsp_core.engine.decoding.streaming import StreamingVae
from sparsp_core.engine.request import Workload
from sparsp_core.patches.windows import WindowStates
from sparsp_core.planner.windows import plan_windows
from sparsp_core.planner.work import ExtraTokens, Work
from sparsp_core.sampling import checks, conditioning, cutting, dry_run, guiders, tokens
from sparsp_core.sampling.latents import latent_of, streams_of
from sparsp_core.sampling.references import REFERENCES, References
from sparsp_core.sampling.request import VideoRequest
from sparsp_core.ui.output import Output

_HINT = 0.3  # the weight of a kept latent in its own noise, in a redo


class VideoJob:
    """One video to make. Making it checks every input, starts no worker, and deletes nothing.

    The video is `length` latents long. LTX's guides stay behind it in one block. Otherwise they are in `guides`, and
    `request` is the `asked` one without them. `cut_as_video` takes a reference picture for part of the video, as
    journals of format 1 do.
    """

    def __init__(self, request: VideoRequest, *, cut_as_video: bool = False) -> None:
        self.asked, first, video, output = request, request.models[0], request.video, request.output
        references = max(first.adapter.references(values) for _, values in request.positive)
        self.references, trimmed = 0 if cut_as_video else references, output.trim_latents > 0
        given, self.guides = 0 if request.beginning is None else request.beginning.shape[2], None
        settings = cutting.blocks(request, request.blocks, self.references, trimmed)
        if request.appended and not plan_windows(settings, request.samples.shape[2], given).whole:
            request, self.guides = cutting.without_guides(request)
            settings = cutting.blocks(request, request.blocks, references, trimmed)
        self.recut = first.name == "WAN21_Vace" and settings != cutting.blocks(request, request.blocks, 0, trimmed)
        output = dataclasses.replace(output, trim_latents=output.trim_latents or references)
        self.request, shape = request, request.samples.shape
        self.plan, self.length = plan_windows(settings, shape[2], given), shape[2] - request.appended
        self.streams = cutting.streams_for(request, self.plan)
        longest = max(len(window.latents) for window in self.plan.windows)
        self.grid = first.adapter.grid({"x": torch.empty((*shape[:2], longest, *shape[3:]), device="meta")})
        asked_fps = output.fps or request.latent.get(timeline.FPS_KEY) or request.positive[0][1].get("frame_rate")
        self.fps = float(asked_fps or video.fps)
        with (untouched := WindowStates([model.patches for model in request.models], many=False).before).in_place():
            dry_run.observe_guidance(request, longest)
        checks.check(self, output.trim_latents)
        sigmas = [float(sigma) for expert in request.experts for sigma in expert.sigmas[:-1]]
        self.sparse_from = request.attention.sparse_from(sigmas)
        blank = [part.to("meta") for part in request.parts]
        self.first_window = [part.shape for part in self.streams.cut(blank, self.plan.windows[0].latents)]
        with untouched.in_place():  # so a dry run leaves nothing in the patches' globals
            self._queries = dry_run.sampler_calls(request, not self.plan.whole) if request.steps else []
            for index, model in enumerate(request.models):
                if model.patches.wrapped and request.steps:
                    guiders.dry_run(request, index, self.first_window)
        self.output = Output(output, *(cells * video.pixels_per_cell for cells in (shape[4], shape[3])))
        if not self.no_video:
            self.output.check_writable()
        self.notes = checks.notes(self)
        self.sound_noise: list[torch.Tensor] = []
        self.noise = Noise(self.plan, request.sampling.seed, self._draw)
        self.random_state = torch.get_rng_state()  # as a stock sampler would find it

    def entries(self, key: str) -> list[Any]:
        """All that both prompts list under a key of their conditioning."""
        return [entry for prompt in self.request.prompts for _, values in prompt for entry in values.get(key) or ()]

    @property
    def cuts_references(self) -> bool:
        """Whether a reference is longer than a window, so that each window gets a part of it."""
        return References(self.plan, self.streams).are_cut(self.entries(REFERENCES))

    @property
    def lookahead(self) -> int:
        """The most latents that a window sees ahead. They come from the same model's previous call."""
        cached = any(a.expert == b.expert for a, b in itertools.pairwise(self._queries))
        return max(map(self.plan.lookahead, range(len(self.plan.windows)))) if cached else 0

    @functools.cached_property
    def kept_windows(self) -> set[int]:
        """The windows that are not sampled, because the mask keeps all that they would predict."""
        if "noise_mask" not in self.request.latent or self.plan.lookahead(0):
            return set()
        masks = conditioning.noise_masks(self.request)
        cut = (self.streams.cut(masks, window.kept) for window in self.plan.windows)
        return {index for index, own in enumerate(cut) if not any(mask.any() for mask in own)}

    @property
    def passes(self) -> int:
        return self.calls * (len(self.plan.windows) - len(self.kept_windows))

    @functools.cached_property
    def extra_tokens(self) -> tuple[ExtraTokens, ...]:
        return tokens.count(self.request, self.plan, self.streams, self.guides, self.grid.area)

    def _draw(self, latents: int) -> torch.Tensor:
        """Draw the picture's noise. The sound's is drawn whole beside it, so that none of it repeats."""
        picture, *sounds = self.request.parts
        latent = self.request.latent | latent_of([picture[:, :, :latents], *sounds])
        noise, *self.sound_noise = streams_of(self.request.sampling.noise(latent, self.request.sampling.seed))
        return noise

    @functools.cached_property
    def _hints(self) -> torch.Tensor | None:
        """How much of each latent that a redo keeps shows in its noise, if the model is not shown them otherwise.

        It would see nothing of them in the first step, which settles the motion.
        """
        request = self.request
        shown = request.video.pins or any("concat_mask" in values for _, values in request.positive)
        return _HINT * (conditioning.noise_mask(request) == 0) if request.redo and not shown else None

    def noise_at(self, latents: Sequence[int]) -> list[torch.Tensor]:
        noise = self.noise.at(latents)
        if self._hints is not None:
            form = self.request.models[0].patcher.get_model_object("latent_format")
            hint = self._hints[:, :, latents].to(noise)
            clean = form.process_in(self.request.samples[:, :, latents]).to(noise)
            noise = (1 - hint**2).sqrt() * noise + hint * (clean - clean.mean((3, 4), keepdim=True))
        return [noise, *self.streams.sound(self.sound_noise, latents)]

    @property
    def continued(self) -> int:
        """How many of the first latents are the end of the shot before."""
        return self.plan.blocks[self.plan.given].start if self.request.continues else 0

    @property
    def sound_frames(self) -> int:
        return self.streams.length if isinstance(self.streams, WithSound) else 0

    @property
    def calls(self) -> int:
        """How often a block's sampler calls the model."""
        return len(self._queries)

    @property
    def no_video(self) -> str:
        """Why nothing will be decoded, or "" if the video will be."""
        if self.request.vae is None:
            return "No vae is connected to the SparSP sampler, so it made no video."
        return "" if self.request.ends_clean else "The sigmas stop above zero, so the noisy latents were not decoded."

    def workload(self) -> Workload:
        request, queries = self.request, self._queries
        facts = [model.facts(request.positive[0][0].shape[1]) for model in request.models]
        sparsity = request.attention.sparsity(self.grid, request.steps)
        dense_calls = sum(float(query.sigma[0]) > self.sparse_from for query in queries)
        guider = request.experts[0].guider
        guided = len(request.named_prompts) if guider and (guider.cfg != 1 or request.further_prompts) else 0
        plan, extra = plan_windows(self.plan.settings, self.length) if self.plan.whole else self.plan, self.extra_tokens
        if self.kept_windows and not plan.whole:
            latents = plan.settings.block_latents * max(1, len(plan.windows) - len(self.kept_windows))
            plan = plan_windows(plan.settings, min(self.length, plan.settings.context_latents + latents))
            extra = (max(extra, key=lambda each: each.divided),) * len(plan.windows)
        work = Work(
            network=max(facts, key=lambda network: sum(network.layer_bytes)),
            plan=plan,
            extra=extra,
            area=self.grid.area,
            model_calls=tuple(len(request.samples) * max(guided, sum(query.branches)) for query in queries) or (1,),
            switch=next((call for call, query in enumerate(queries) if query.expert), None),
            sparsity=sparsity and dataclasses.replace(sparsity, dense_calls=dense_calls),
        )
        shape = request.samples[:, :, : self.length].shape
        vae = None if self.no_video else StreamingVae(request.vae, request.video, shape, self.grid.latents)
        return Workload(work=work, grid=self.grid, vae=vae)

    def settings(self) -> dict[str, Any]:
        """The settings as they are used, for the report."""
        request = self.request
        return {
            **dataclasses.asdict(self.plan.settings),
            "lookahead_latents": self.lookahead,
            "hold_colour": request.blocks.hold_colour,
            "steps": request.steps,
            "switch_step": len(request.experts[0].sigmas) - 1 if len(request.experts) > 1 else None,
            "fps": self.fps,
        }
