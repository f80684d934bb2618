from typing import Any

from comfy_api.latest import io

from sparsp_core import comfy_compat

from . import sampler_base


class SparSPSamplerCustom(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return sampler_base.schema(
            "SparSPSamplerCustom",
            "SparSP Sampler Custom",
            "SparSP Sampler with the noise, sampler and sigmas of ComfyUI's custom sampling nodes.",
            [
                *sampler_base.model_inputs(),
                sampler_base.noise_input(),
                *sampler_base.schedule_inputs(),
                sampler_base.cfg_input(),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> int:
        return sampler_base.stops_so_far()

    @classmethod
    def execute(cls, noise: Any, sampler: Any, sigmas: Any, **inputs: Any) -> io.NodeOutput:
        comfy_compat.require()
        from sparsp_core.sampling.request import SamplerSettings

        return sampler_base.sample(SamplerSettings.custom(noise, sampler, sigmas), cls.hidden, inputs)
