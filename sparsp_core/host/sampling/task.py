"""A recipe with every automatic choice made and checked: its windows, noise and calls, and its journal's name."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from typing import Any

import comfy.model_base
import comfy.model_patcher
import torch

from sparsp_core import limits
from sparsp_core.attention.settings import AttentionSettings
from sparsp_core.denoise import timeline
from sparsp_core.denoise.fingerprint import fingerprint
from sparsp_core.denoise.journal import Journal
from sparsp_core.denoise.noise import Noise
from sparsp_core.errors import InputError
from sparsp_core.host.decode import sound
from sparsp_core.host.families import vaes
from sparsp_core.host.model import packing, patches
from sparsp_core.host.sampling import conditioning, cutting, forms, guiders, guides, pooled_model, rehearsal, tokens
from sparsp_core.host.sampling import sigmas as schedules
from sparsp_core.host.sampling.latents import streams_of
from sparsp_core.host.sampling.recipe import Recipe, long_video
from sparsp_core.host.sampling.references import REFERENCES, References
from sparsp_core.host.ui.output import Output, OutputSettings
from sparsp_core.patches.identity import Identity
from sparsp_core.patches.windows import WindowStates
from sparsp_core.plan.blocks import BlockSettings
from sparsp_core.plan.windows import plan_windows
from sparsp_core.plan.work import Decoding, ExtraTokens, Work
from sparsp_core.pool.settings import PoolSettings

# Raise it whenever the same inputs come to give other latents, so that no run resumes from stale blocks.
_METHOD = 1


class Task:
    """Making one checks every input, and starts no worker. Its `notes` are for the report.

    The video is `length` latents long. LTX's guides stay behind it in one block. Otherwise they are in `guides`, and
    `recipe` is the `asked` one without them.
    """

    def __init__(
        self,
        recipe: Recipe,
        output: OutputSettings,
        vae: Any = None,
        pool: PoolSettings | None = None,
        blocks: BlockSettings | None = None,
        attention: AttentionSettings | None = None,
        audio_vae: Any = None,
        *,
        cut_as_video: bool = False,
    ) -> None:
        """`cut_as_video` takes a reference picture for part of the video, as journals of format 1 do."""
        self.asked, self.vae, self.audio_vae = recipe, vae, audio_vae
        self.models = [expert.model for expert in recipe.experts]
        first, video = self.models[0], recipe.video
        choice = pooled_model.chosen(first.patcher, pool, attention)
        self.pool = choice.pool
        self.attention, *_ = (model.attention(choice.attention, len(self.models)) for model in self.models)
        references = max(first.family.references(values) for _, values in recipe.positive)
        blocks, trimmed = blocks or BlockSettings(), output.trim_latents > 0
        self._given = (recipe, output, vae, pool, blocks, attention)
        given, self.guides = 0 if recipe.beginning is None else recipe.beginning.shape[2], None
        settings = cutting.blocks(recipe, blocks, 0 if cut_as_video else references, trimmed)
        if recipe.appended and not plan_windows(settings, recipe.samples.shape[2], given).whole:
            recipe, self.guides = cutting.without_guides(recipe)
            settings = cutting.blocks(recipe, blocks, references, trimmed)
        self._recut = first.name == "WAN21_Vace" and settings != cutting.blocks(recipe, blocks, 0, trimmed)
        output = dataclasses.replace(output, trim_latents=output.trim_latents or references)
        self.recipe, shape = recipe, recipe.samples.shape
        self.plan, self.length = plan_windows(settings, shape[2], given), shape[2] - recipe.appended
        self.streams = cutting.streams_of(recipe, self.plan)
        longest = max(len(window.latents) for window in self.plan.windows)
        self.grid = first.family.grid({"x": torch.empty((*shape[:2], longest, *shape[3:]), device="meta")})
        asked_fps = output.fps or recipe.latent.get(timeline.FPS_KEY) or recipe.positive[0][1].get("frame_rate")
        self.fps = float(asked_fps or video.fps)
        with (untouched := WindowStates(self.models, many=False).before).in_place():
            rehearsal.observe_guidance(recipe, longest)
        self._check(output)
        sigmas = [float(sigma) for expert in recipe.experts for sigma in expert.sigmas[:-1]]
        self.sparse_from = self.attention.sparse_from(sigmas)
        blank = [part.to("meta") for part in recipe.parts]
        self.first_window = [part.shape for part in self.streams.cut(blank, self.plan.windows[0].latents)]
        with untouched.in_place():  # so a rehearsal leaves nothing in the patches' globals
            self._questions = rehearsal.rehearse(recipe, not self.plan.whole) if recipe.steps else []
            for index in (index for index, model in enumerate(self.models) if model.wrapped and recipe.steps):
                guiders.rehearse(recipe, index, self.first_window)
        self.output = Output(output, *(cells * video.pixels_per_cell for cells in (shape[4], shape[3])))
        if not self.no_video:
            self.output.check_writable()
        self.notes = self._notes(blocks, 0 if cut_as_video else references)
        self._sound_noise: list[torch.Tensor] = []
        self.noise = Noise(self.plan, recipe.sampling.seed, self._draw)
        self.random_state = torch.get_rng_state()  # as a stock sampler would find it

    def as_in_format_1(self) -> "Task | None":
        """The same job with the windows that a journal of format 1 would have, if those are others and can run."""
        with contextlib.suppress(InputError):
            return Task(*self._given, cut_as_video=True) if self._recut else None
        return None

    def _entries(self, key: str) -> list[Any]:
        return [entry for side in self.recipe.sides for _, values in side for entry in values.get(key) or ()]

    @property
    def _cuts_references(self) -> bool:
        return References(self.plan, self.streams).are_cut(self._entries(REFERENCES))

    def discard_if_wrong(self, journal: Journal) -> None:
        """Empty a journal whose blocks an earlier release made from wrong inputs. A new one is marked as right."""
        video, sound, faults = self.recipe.video, self.recipe.sound, {}
        keyframes = self._entries(guides.KEYFRAMES)
        starts = (conditioning.new_frames(window, video).start for window in self.plan.windows)
        if any(guides.splits_a_chunk(keyframes, start, video) for start in starts):
            faults["guide clips"] = "lost a part of a guide clip"
        if self._cuts_references:
            faults["long references"] = "gave every window all of a long reference"
        if sound and video.sound and sound.fps >= 2 * video.sound.per_second and len(self.plan.blocks[0]) == 1:
            faults["first block"] = "gave its first block no sound"
        if wrong := [fault for name, fault in faults.items() if not journal.choice(name, "right", released="")]:
            journal.note(f"An earlier release began this job, and {wrong[0]}. So the job starts over.")
            journal.remove()
            self.discard_if_wrong(journal)

    @property
    def _lookahead(self) -> int:
        """The most latents that a window sees ahead. They come from the same model's previous call."""
        cached = any(a.expert == b.expert for a, b in itertools.pairwise(self._questions))
        return max(map(self.plan.lookahead, range(len(self.plan.windows)))) if cached else 0

    def _notes(self, blocks: BlockSettings, references: int) -> list[str]:
        notes = [note for expert in self.recipe.experts for note in schedules.notes(expert.sigmas)]
        notes += [*self.recipe.notes, *cutting.notes(self.recipe, blocks, self.plan, references, self._lookahead)]
        if not self.output.settings.crf and not self.no_video:
            notes.append("crf is 0, but 1 is used, because browsers do not play lossless H.264.")
        if references > self.plan.settings.anchor and not self.plan.whole:
            notes.append(
                "Later windows see only the first reference picture. Join the pictures into one."
                if self.plan.settings.anchor
                else "anchor is off, so later windows do not see the reference picture. Set it to auto."
            )
        if self._cuts_references:
            notes.append(
                "A reference video or sound is longer than a window, so each window gets the part at its own time. "
                "To show every window the same reference, shorten it."
            )
        if self.audio_vae and not self.recipe.sound and not self.no_video:
            notes.append("The video is silent, because latent_image has no sound. Add one with Concat AV Latent.")
        if self.recipe.sound and not self.audio_vae and not self.no_video:
            notes.append("The video is silent, because no audio_vae is connected. The LATENT has the sound.")
        for note in notes:
            logging.warning("SparSP: %s", note)
        return notes

    def _check(self, output: OutputSettings) -> None:
        recipe, channels, latents = self.recipe, self.recipe.samples.shape[1], self.length
        what = "The number of tokens in a window"
        limits.at_most(what, self.grid.tokens, limits.WINDOW_TOKENS, "Use smaller blocks.")
        cached = any(map(self.plan.lookahead, range(len(self.plan.windows))))
        for model in self.models:
            patches.check_for_queue(model.patcher, model.socket, cached)
            if model.grafts.uncuttable and not self.plan.whole:
                raise InputError(
                    f"{model.socket} has {model.grafts.uncuttable[0]}, whose video cannot be cut into windows. "
                    "Bypass that node, or make the clip one block."
                )
        conditioning.check(recipe, self.plan)
        most = self.grid.tokens + max(extra.divided for extra in self._extra_tokens)
        limits.at_most(what, most, limits.WINDOW_TOKENS, "Use fewer or smaller references, or smaller blocks.")
        if not 0 <= output.trim_latents < latents:
            raise InputError(f"trim_latents is {output.trim_latents}, but there are {latents} latents. Set it lower.")
        if output.trim_latents % (step := len(recipe.video.rhythm) or 1):
            raise InputError(f"trim_latents is {output.trim_latents}. For this model, use a multiple of {step}.")
        if self.audio_vae is not None:
            sound.check(self.audio_vae, long_video(self.models[0]))
        if self.audio_vae is not None and recipe.sound and abs(self.fps - recipe.sound.fps) > 1e-3:
            raise InputError(
                f"fps is {self.fps:g}, but the sound is made for {recipe.sound.fps:g}, and would drift. Set fps to 0."
            )
        if self.vae is not None and (self.vae.latent_channels, self.vae.latent_dim) != (channels, 3):
            raise InputError(f"vae is not a video VAE for this model's {channels} latent channels. Load its own.")
        network = self.vae and self.vae.first_stage_model
        if vaes.carries_cache(network) and (colours := vaes.colour_channels(network)) != 3:
            raise InputError(
                f"vae decodes to {colours} channels, but the video holds only red, green and blue. Load the model's "
                "usual VAE, or disconnect vae and decode the LATENT with the node that is meant for this one."
            )
        if not recipe.ends_clean and self.plan.settings.context_mode == "chain" and len(self.plan.windows) > 1:
            raise InputError("context_mode chain needs finished blocks, but the sigmas stop above zero. Use blend.")
        pooled_model.check_layout(self.models[0], self.pool)

    @functools.cached_property
    def _extra_tokens(self) -> tuple[ExtraTokens, ...]:
        return tokens.count(self.recipe, self.plan, self.streams, self.guides, self.grid.area)

    def _draw(self, latents: int) -> torch.Tensor:
        """The sound's noise is drawn whole, so that none of it repeats."""
        picture, *sounds = self.recipe.parts
        samples = forms.nested([picture[:, :, :latents], *sounds])
        noise, *self._sound_noise = streams_of(self.recipe.sampling.noise({**self.recipe.latent, "samples": samples}))
        return noise

    def noise_at(self, latents: range) -> list[torch.Tensor]:
        return [self.noise.at(latents), *self.streams.sound(self._sound_noise, latents)]

    @property
    def calls(self) -> int:
        """How often a block's sampler calls the model."""
        return len(self._questions)

    @property
    def no_video(self) -> str:
        """Why nothing will be decoded, if so."""
        if self.vae is None:
            return "No vae is connected to the SparSP sampler, so it made no video."
        return "" if self.recipe.ends_clean else "The sigmas stop above zero, so the noisy latents were not decoded."

    def identity(self) -> str:
        """It covers everything that decides the latents, and nothing else."""
        recipe = self.asked
        options = [model.grafts.decisive_options() for model in self.models]
        experts = [
            (m.digest(), m.blueprint, m.patcher.object_patches, own, e.sigmas, e.cfg)
            for m, own, e in zip(self.models, options, recipe.experts, strict=True)
        ]
        sampling = (recipe.sampling.sampler, recipe.sampling.seed, self.noise.order, self.noise.pool)
        timed = self.fps if any(timeline.KEY in values for _, values in recipe.positive + recipe.negative) else None
        content: tuple[Any, ...] = (recipe.positive, recipe.negative, recipe.latent, recipe.beginning, timed)
        content += (recipe.sound, self._sound_noise) if recipe.sound else ()
        opaque = (comfy.model_patcher.ModelPatcher, comfy.model_base.BaseModel)
        link = () if self.pool.link_precision == "exact" else (self.pool.link_precision,)  # older journals have none
        carried, files = zip(*map(packing.identity, self.models), strict=True)
        patched = [(*own, *m.switches.items()) for own, m in zip(carried, self.models, strict=True)]
        hidden = Identity(self.models, (recipe.sampling.sampler, content), set().union(*files))
        self.notes += [hidden.note()] if hidden.unreadable else []
        later = (*link, patched) if any(patched) else link
        names = {key: name for m, own in zip(self.models, patched, strict=True) if own for key, name in m.names.items()}
        decisive = (_METHOD, experts, sampling, content, self.plan.settings, self.attention, *later, *hidden.parts())
        return fingerprint(decisive, opaque, names=names)

    def work(self, decoding: Decoding | None) -> Work:
        facts = [model.facts(self.recipe.positive[0][0].shape[1]) for model in self.models]
        sparsity = self.attention.sparsity(self.grid, self.recipe.steps)
        dense_calls = sum(float(question.sigma[0]) > self.sparse_from for question in self._questions)
        return Work(
            network=max(facts, key=lambda network: sum(network.layer_bytes)),
            plan=plan_windows(self.plan.settings, self.length) if self.plan.whole else self.plan,
            extra=self._extra_tokens,
            area=self.grid.area,
            jobs=tuple(len(self.recipe.samples) * sum(question.branches) for question in self._questions) or (1,),
            switch=next((call for call, question in enumerate(self._questions) if question.expert), None),
            sparsity=sparsity and dataclasses.replace(sparsity, dense_calls=dense_calls),
            decoding=decoding,
        )

    def settings(self) -> dict[str, Any]:
        """The values used, for the report."""
        return {
            **dataclasses.asdict(self.plan.settings),
            "lookahead_latents": self._lookahead,
            "attention": self.attention.to_json(),
            "steps": self.recipe.steps,
            "switch_step": len(self.recipe.experts[0].sigmas) - 1 if len(self.models) > 1 else None,
            "fps": self.fps,
            "dtype": str(self.models[0].dtype).removeprefix("torch."),
        }
