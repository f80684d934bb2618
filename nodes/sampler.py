from typing import Any

import comfy.samplers
from comfy_api.latest import io

from sparsp_core import comfy_compat, limits

from . import sampler_base


class SparSPSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        stock = comfy.samplers.KSampler
        return sampler_base.schema(
            "SparSPSampler",
            "SparSP Sampler",
            "KSampler, VAE Decode and Save Video in one: on all your GPUs, at any length, shown as it is made.",
            [
                *sampler_base.model_inputs(),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=2**64 - 1,
                    control_after_generate=True,
                    tooltip="Keep it fixed to resume a run that was stopped.",
                ),
                io.Int.Input(
                    "steps", default=20, min=1, max=limits.STEPS, tooltip="Denoising steps, for both experts together."
                ),
                sampler_base.cfg_input(),
                io.Combo.Input(
                    "sampler_name", stock.SAMPLERS, default="euler", tooltip="Any of ComfyUI's. Each block has its own."
                ),
                io.Combo.Input(
                    "scheduler",
                    stock.SCHEDULERS,
                    default=stock.SCHEDULERS[0],
                    tooltip="How the noise falls from step to step.",
                ),
                io.Float.Input(
                    "denoise",
                    default=1.0,
                    min=0,
                    max=1,
                    step=0.01,
                    tooltip="Below 1 keeps some of latent_image, for video to video.",
                ),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> int:
        return sampler_base.stops_so_far()

    @classmethod
    def execute(
        cls, seed: int, steps: int, sampler_name: str, scheduler: str, denoise: float, **inputs: Any
    ) -> io.NodeOutput:
        comfy_compat.require()
        from sparsp_core.sampling.request import SamplerSettings

        return sampler_base.sample(
            SamplerSettings.stock(seed, steps, sampler_name, scheduler, denoise), cls.hidden, inputs
        )
