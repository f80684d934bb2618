"""What a sampler node was asked to make, checked before any work starts."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import comfy.sample
import comfy.samplers
from torch import Tensor

from sparsp_core import limits
from sparsp_core.attention.settings import AttentionSettings
from sparsp_core.blocks import timeline
from sparsp_core.blocks.timeline import Conditioning
from sparsp_core.engine.model import Model
from sparsp_core.engine.request import SampleRequest
from sparsp_core.errors import InputError
from sparsp_core.models.long_video import LongVideo
from sparsp_core.planner.blocks import BlockSettings
from sparsp_core.pool.settings import PoolSettings
from sparsp_core.sampling import guides, latents
from sparsp_core.sampling.edit_list import Scene
from sparsp_core.sampling.latents import Latent, Sound
from sparsp_core.sampling.pooled import wrappers
from sparsp_core.ui.output import OutputSettings

_CAUSE = (
    "A scheduler whose shift follows the latent's length, like LTXVScheduler, breaks down on a long video. "
    "Disconnect its latent input, or give it a latent that is only as long as the model was trained on."
)


def _idle(sigmas: Tensor) -> int:
    return int((sigmas[1:] == sigmas[:-1]).sum())


def _check_sigmas(sigmas: Tensor) -> None:
    if not sigmas.isfinite().all():
        raise InputError(f"sigmas has NaN or infinite values. {_CAUSE}")
    if 2 * _idle(sigmas) > len(sigmas):
        raise InputError(
            f"sigmas repeats itself, so {_idle(sigmas)} of its {len(sigmas) - 1} steps do nothing. {_CAUSE}"
        )


def sigma_notes(sigmas: Tensor) -> list[str]:
    if idle := _idle(sigmas):
        return [
            f"{idle} of {len(sigmas) - 1} steps do nothing, because their sigmas repeat. Use fewer steps, or if the "
            "scheduler is given the latent, as LTXVScheduler is, disconnect that."
        ]
    return []


def _check_number(name: str, value: float) -> None:
    if not math.isfinite(value):
        raise InputError(f"{name} is {value}. Set it to a number, or check the node that it is connected to.")


@dataclass(frozen=True)
class Expert:
    model: Model
    sigmas: Tensor
    cfg: float
    guider: Any = None  # one that does more than CFG. Each window then has a copy of it


@dataclass(frozen=True, kw_only=True)
class SamplerSettings:
    """The sampler with its seed. `sigmas` gives a MODEL's whole schedule, and `noise` the noise for a LATENT."""

    name: str
    sampler: Any
    seed: int
    sigmas: Callable[[Any], Tensor]
    noise: Callable[[Latent, int], Tensor]

    @classmethod
    def stock(cls, seed: int, steps: int, sampler_name: str, scheduler: str, denoise: float) -> "SamplerSettings":
        """Returns the settings that KSampler would make of these widgets."""
        limits.at_most("steps", steps, limits.STEPS, "Use fewer.")
        _check_number("denoise", denoise)
        if denoise > 0:
            limits.at_most("steps / denoise", round(steps / denoise), 1000 * limits.STEPS, "Raise denoise.")
        return cls(
            name=sampler_name,
            sampler=comfy.samplers.sampler_object(sampler_name),
            seed=seed,
            sigmas=lambda model: comfy.samplers.KSampler(model, steps, "cpu", sampler_name, scheduler, denoise).sigmas,
            noise=lambda latent, seed: comfy.sample.prepare_noise(latent["samples"], seed, latent.get("batch_index")),
        )

    @classmethod
    def custom(cls, noise: Any, sampler: Any, sigmas: Tensor) -> "SamplerSettings":
        limits.at_most("The number of sigmas", len(sigmas), limits.STEPS + 1, "Use fewer steps.")
        _check_sigmas(sigmas)
        function = getattr(sampler, "sampler_function", type(sampler))
        name = getattr(function, "__name__", "custom").removeprefix("sample_")

        def draw(latent: Latent, seed: int) -> Tensor:
            if seed == noise.seed:
                return noise.generate_noise(latent)
            (seeded := copy.copy(noise)).seed = seed
            return seeded.generate_noise(latent)

        return cls(name=name, sampler=sampler, seed=noise.seed, sigmas=lambda _: sigmas, noise=draw)


@dataclass(frozen=True, kw_only=True)
class VideoRequest(SampleRequest):
    """All that a SparSP sampler was asked. `latent` and `beginning` are the picture's, without the sound.

    `prompt_names` are a guider's names for `prompts`. With `denoised`, the model's last estimate is wanted too.
    If the request `continues` a film's shot, `beginning` only keeps the place for that one's end. With `redo`, what
    the mask keeps comes back unchanged. `scene` describes its latent, if that is a part of a finished video.
    """

    experts: list[Expert]
    sampling: SamplerSettings
    positive: Conditioning
    negative: Conditioning
    latent: Latent
    beginning: Tensor | None
    video: LongVideo
    blocks: BlockSettings
    output: OutputSettings
    vae: Any = None
    audio_vae: Any = None
    sound: Sound | None = None
    notes: tuple[str, ...] = ()
    further_prompts: tuple[Conditioning, ...] = ()
    prompt_names: tuple[str, ...] = ("positive", "negative")
    denoised: bool = False
    continues: bool = False
    redo: bool = False
    scene: Scene | None = None

    @property
    def samples(self) -> Tensor:
        return self.latent["samples"]

    @property
    def prompts(self) -> tuple[Conditioning, ...]:
        return self.positive, self.negative, *self.further_prompts

    @property
    def named_prompts(self) -> dict[str, Conditioning]:
        return {name: prompt for name, prompt in zip(self.prompt_names, self.prompts, strict=True) if prompt}

    @property
    def parts(self) -> list[Tensor]:
        return [self.samples, *([self.sound.samples] if self.sound else [])]

    @property
    def appended(self) -> int:
        """How many of the last latents are guides, and not the video."""
        return guides.appended(self.positive, self.samples)

    @property
    def steps(self) -> int:
        return sum(max(0, len(expert.sigmas) - 1) for expert in self.experts)

    def first_step(self, expert: int) -> int:
        return sum(len(earlier.sigmas) - 1 for earlier in self.experts[:expert])

    @property
    def ends_clean(self) -> bool:
        return not self.steps or float(self.experts[-1].sigmas[-1]) == 0


def long_video(model: Model) -> LongVideo:
    video = model.long_video()
    if video is None:
        raise InputError(
            f"{model.socket} is a {model.name}, for which this node has no long video or streaming. Connect it to "
            "SparSP Model and use a stock sampler."
        )
    return video


def _experts(
    model: Model, low: Model | None, sampling: SamplerSettings, cfg: float, switch_step: int, low_noise_cfg: float
) -> list[Expert]:
    sigmas = sampling.sigmas(model.patcher).cpu()
    if low is None or not len(sigmas):
        return [Expert(model, sigmas, cfg)]
    steps = len(sigmas) - 1
    ours, theirs = (m.build_config["unet_config"] | {"class": type(m.patcher.model).__name__} for m in (model, low))
    if differing := [
        f"{k} {theirs.get(k)} against {ours.get(k)}" for k in ours if k != "dtype" and ours[k] != theirs.get(k)
    ]:
        raise InputError(f"low_noise_model has another shape than model: {', '.join(differing)}. Use a matching pair.")
    switch = switch_step or steps // 2
    if not 0 < switch < steps:
        raise InputError(
            f"switch_step is {switch_step}, but the schedule has {steps} steps and each expert needs one. "
            f"Use 2 steps or more, and set it below their number, or to 0 for half."
        )
    later = sampling.sigmas(low.patcher).cpu()[switch:]
    return [Expert(model, sigmas[: switch + 1], cfg), Expert(low, later, cfg if low_noise_cfg < 0 else low_noise_cfg)]


def _expert_notes(two: bool, switch_step: int, low_noise_cfg: float) -> tuple[str, ...]:
    if two:
        odd = low_noise_cfg < 0 and low_noise_cfg != -1
        return (f"low_noise_cfg is {low_noise_cfg:g}, which is taken for -1: the same as cfg.",) if odd else ()
    return tuple(
        f"{name} is {value:g}, but has no effect, because no low_noise_model is connected."
        for name, value, default in (("switch_step", switch_step, 0), ("low_noise_cfg", low_noise_cfg, -1))
        if value != default
    )


def make_request(
    sampling: SamplerSettings,
    output: OutputSettings,
    *,
    model: Any,
    positive: Conditioning,
    negative: Conditioning,
    latent_image: Latent,
    cfg: float,
    low_noise_model: Any = None,
    continue_from: Latent | None = None,
    switch_step: int = 0,
    low_noise_cfg: float = -1,
    vae: Any = None,
    audio_vae: Any = None,
    pool: PoolSettings | None = None,
    blocks: BlockSettings | None = None,
    attention: AttentionSettings | None = None,
    guider: Any = None,
    further_prompts: Sequence[Conditioning] = (),
    model_for: Callable[[Any, AttentionSettings | None, str], Model] = Model,
    **more: Any,
) -> VideoRequest:
    """Checks a sampler node's inputs, which the keywords are named after, and returns its request.

    `guider` is one that does more than CFG, and `more` has further fields of the request.
    """
    _check_number("cfg", cfg)
    _check_number("low_noise_cfg", low_noise_cfg)
    settings = wrappers.chosen(model, pool, attention)
    first = model_for(model, settings.attention, "model")
    video = latents.video_for(latent_image, continue_from, long_video(first))
    latent = latents.picture(latent_image, first, video)
    beginning = latents.beginning(continue_from, latent["samples"], first, video)
    fps, appended = float(positive[0][1].get("frame_rate", video.fps)), guides.appended(positive, latent["samples"])
    low = low_noise_model and model_for(low_noise_model, first.asked_attention, "low_noise_model")
    experts = [replace(e, guider=guider) for e in _experts(first, low, sampling, cfg, switch_step, low_noise_cfg)]
    for expert in experts if guider else ():
        expert.model.patches.wrapped = True
    return VideoRequest(
        models=tuple(expert.model for expert in experts),
        pool=settings.pool,
        attention=first.attention(len(experts)),
        blocks=blocks or BlockSettings(),
        output=output,
        vae=vae,
        audio_vae=audio_vae,
        experts=experts,
        sampling=sampling,
        positive=timeline.accepted(positive),
        negative=timeline.accepted(negative),
        latent=latent,
        beginning=beginning,
        video=video,
        sound=latents.sound(latent_image, continue_from, video, fps, appended),
        notes=_expert_notes(low_noise_model is not None, switch_step, low_noise_cfg),
        further_prompts=tuple(map(timeline.accepted, further_prompts)),
        **more,
    )
