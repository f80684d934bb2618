from typing import Any

from comfy_api.input_impl import VideoFromFile
from comfy_api.latest import io

from sparsp_core import comfy_compat
from sparsp_core.video.formats import FORMATS

from .sampler_base import metadata
from .sockets import CATEGORY, Pool


class SparSPExport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SparSPExport",
            display_name="SparSP Export",
            category=CATEGORY,
            description="Decodes, upscales, interpolates and saves a video of any length, on all your GPUs.",
            inputs=[
                io.Latent.Input("samples", tooltip="From a sampler, or from SparSP Load Take."),
                io.Vae.Input("vae", tooltip="The model's VAE."),
                io.Combo.Input(
                    "format",
                    list(FORMATS),
                    default="h264",
                    tooltip="h264 plays everywhere. prores is for editors. ffv1 and png are lossless.",
                ),
                io.Float.Input(
                    "scale",
                    default=0,
                    min=0,
                    max=16,
                    step=0.25,
                    round=0.001,
                    tooltip="How many times as wide and high the video becomes. 0 is the upscale model's own, or 1.",
                ),
                io.Int.Input(
                    "frame_multiplier",
                    default=1,
                    min=1,
                    max=16,
                    tooltip="How many times as many frames, in the same duration. It needs interp_model.",
                ),
                io.Int.Input(
                    "crf", default=16, min=0, max=51, tooltip="For h264 and h265: lower is better and larger."
                ),
                io.String.Input(
                    "filename_prefix",
                    default="video/SparSP_export",
                    tooltip="The start of the name, in the output folder.",
                ),
                io.Vae.Input("audio_vae", optional=True, tooltip="For LTX-2 and MiniMax H3. Unconnected: no sound."),
                io.UpscaleModel.Input("upscale_model", optional=True, tooltip="Unconnected: scale is a plain resize."),
                io.Custom("INTERP_MODEL").Input(
                    "interp_model", optional=True, tooltip="From Load Frame Interpolation Model."
                ),
                Pool.Input(
                    "pool", optional=True, tooltip="Unconnected: the workers that are running, or else every GPU."
                ),
            ],
            outputs=[io.Video.Output(tooltip="The saved video; of a batch, the first.")],
            hidden=[io.Hidden.prompt, io.Hidden.extra_pnginfo],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        comfy_compat.require()
        from sparsp_core.export.request import make_request
        from sparsp_core.export.run import run

        made = run(make_request(metadata(cls.hidden), **inputs))
        shown = (
            {"images": made.entries, "animated": (True,)}
            if made.video.suffix == ".mp4"
            else {"sparsp_files": made.entries}
        )
        return io.NodeOutput(VideoFromFile(str(made.video)), ui=shown)
