from typing import Any

from comfy_api.latest import io

from sparsp_core import comfy_compat

from . import sampler_base


class SparSPSamplerCustomAdvanced(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return sampler_base.schema(
            "SparSPSamplerCustomAdvanced",
            "SparSP Sampler Custom Advanced",
            "SamplerCustomAdvanced on all your GPUs, at any length, shown as it is made.",
            [
                sampler_base.noise_input(),
                io.Guider.Input("guider", tooltip="From BasicGuider, CFGGuider or any other guider node."),
                *sampler_base.schedule_inputs(),
                sampler_base.latent_input(),
            ],
            [
                io.Latent.Output("output", display_name="output", tooltip="The whole video's latents."),
                io.Latent.Output(
                    "denoised_output", display_name="denoised_output", tooltip="The model's last estimate of them."
                ),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> int:
        return sampler_base.stops_so_far()

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        comfy_compat.require()
        from sparsp_core.sampling.advanced import sample

        result = sample(sampler_base.output_settings(cls.hidden, inputs), **inputs)
        return sampler_base.node_output(result, result.latent, result.denoised)
