"""What the samplers share: their sockets, their later widgets, their outputs and the call into the core."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from comfy.cli_args import args
from comfy_api.input_impl import VideoFromFile
from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker

from sparsp_core import comfy_compat, files, limits

from .sockets import CATEGORY, Blocks, Shots, attention_input, pool_input

_OUTPUT_WIDGETS = ("trim_latents", "fps", "filename_prefix", "save_output", "crf", "keep_take")


class _VideoWithTake(VideoFromFile):
    """A sampler's video. Where a later node saves it, its take goes too."""

    def __init__(self, file: str) -> None:
        super().__init__(file)
        self._take = Path(file).with_suffix(".take")

    def save_to(self, path: Any, *args: Any, **kwargs: Any) -> None:
        super().save_to(path, *args, **kwargs)
        if isinstance(path, str | Path) and self._take.exists() and not Path(path).with_suffix(".take").exists():
            with files.replacing(Path(path).with_suffix(".take"), durable=True) as partial:
                shutil.copyfile(self._take, partial)


def cfg_input() -> Any:
    return io.Float.Input(
        "cfg",
        default=8.0,
        min=0,
        max=100,
        step=0.1,
        round=0.01,
        tooltip="How strongly to follow the prompt. At 1 the negative prompt costs nothing.",
    )


def latent_input() -> Any:
    return io.Latent.Input("latent_image", tooltip="An empty video latent of any length, or a video to change.")


def model_inputs() -> list[Any]:
    return [
        io.Model.Input("model", tooltip="From a stock loader. With two experts, the high-noise one."),
        io.Conditioning.Input("positive", tooltip="What the video should show."),
        io.Conditioning.Input("negative", tooltip="What it should not."),
        latent_input(),
    ]


def noise_input() -> Any:
    return io.Noise.Input("noise", tooltip="From RandomNoise or DisableNoise.")


def schedule_inputs() -> list[Any]:
    return [
        io.Sampler.Input(
            "sampler", tooltip="From KSamplerSelect or any other sampler node. It is run once for each block."
        ),
        io.Sigmas.Input(
            "sigmas", tooltip="Each step's noise level, for both experts. If the last is above zero, no video is made."
        ),
    ]


def schema(node_id: str, name: str, description: str, own_inputs: list[Any], latents: Sequence[Any] = ()) -> io.Schema:
    return io.Schema(
        node_id=node_id,
        display_name=name,
        category=CATEGORY,
        description=description,
        inputs=[
            *own_inputs,
            io.Int.Input(
                "switch_step",
                default=0,
                min=0,
                max=limits.STEPS,
                tooltip="The steps that model takes before low_noise_model. 0 is half.",
            ),
            io.Float.Input(
                "low_noise_cfg",
                default=-1,
                min=-1,
                max=100,
                step=0.1,
                round=0.01,
                tooltip="cfg for low_noise_model. -1 is the same as cfg.",
            ),
            io.Int.Input(
                "trim_latents",
                default=0,
                min=0,
                max=limits.LATENTS,
                tooltip=(
                    "Latents at the start to leave out of the video. The LATENT keeps them. "
                    "At 0, only a VACE reference picture is left out."
                ),
            ),
            io.Float.Input(
                "fps",
                default=0,
                min=0,
                max=240,
                step=1,
                round=0.001,
                tooltip="Frames per second of the video. 0 is the model's own.",
            ),
            io.String.Input(
                "filename_prefix",
                default="video/SparSP",
                tooltip=(
                    "The start of the file's name, inside the output folder. As in Save Video, it may have "
                    "%date:yyyy-MM-dd% or %Node.widget% in it."
                ),
            ),
            io.Boolean.Input("save_output", default=True, tooltip="Off puts the video in the temp folder."),
            io.Int.Input("crf", default=19, min=0, max=51, tooltip="H.264 quality: lower is better and larger."),
            io.Vae.Input(
                "vae", optional=True, tooltip="Decodes and streams blocks as they finish. Unconnected: latents only."
            ),
            io.Model.Input("low_noise_model", optional=True, tooltip="Wan 2.2's second expert."),
            io.Latent.Input(
                "continue_from",
                optional=True,
                tooltip="A finished video's LATENT, kept as the beginning of this longer one.",
            ),
            pool_input(),
            Blocks.Input(
                "blocks",
                optional=True,
                tooltip=(
                    "How to cut a long video. Unconnected: one block if the model was trained that long, else the "
                    "defaults."
                ),
            ),
            attention_input(),
            io.Vae.Input("audio_vae", optional=True, tooltip="For LTX-2 and MiniMax H3. Unconnected: a silent video."),
            Shots.Input("shots", optional=True, tooltip="A film's shots after this sampler's own, from SparSP Shot."),
            io.Boolean.Input(
                "keep_take",
                default=True,
                optional=True,
                tooltip="Saves the latents beside the video, so that it can be redone, extended or exported later.",
            ),
        ],
        outputs=[
            *(latents or [io.Latent.Output(tooltip="The whole video's latents.")]),
            io.Video.Output(tooltip="The saved video; of a batch, the first."),
            io.String.Output(
                display_name="report", tooltip="JSON: the settings used, the layout, and where the time went."
            ),
        ],
        hidden=[io.Hidden.prompt, io.Hidden.extra_pnginfo],
        is_output_node=True,
        not_idempotent=True,
    )


def stops_so_far() -> int:
    """Counts this node's stopped runs for its cache key, so that a stopped run is never served as a whole one."""
    if comfy_compat.incompatibility():
        return 0
    from sparsp_core.ui import progress

    return progress.stops[comfy_compat.current_node()]


def metadata(hidden: Any) -> dict[str, Any]:
    return {**(hidden.extra_pnginfo or {}), "prompt": hidden.prompt} if hidden and not args.disable_metadata else {}


def output_settings(hidden: Any, inputs: dict[str, Any]) -> Any:
    """Takes the widgets about the saved file out of `inputs`."""
    from sparsp_core.ui.output import OutputSettings

    return OutputSettings(
        **{name: inputs.pop(name) for name in _OUTPUT_WIDGETS if name in inputs}, metadata=metadata(hidden)
    )


def node_output(result: Any, *latents: Any) -> io.NodeOutput:
    # A blocker with no message skips the later nodes without an error, as a Stop with nothing final should.
    video = _VideoWithTake(str(result.videos[0])) if result.videos else ExecutionBlocker(result.no_video or None)
    report = json.dumps(result.report, indent=1)
    shown: dict[str, Any] = {"images": result.entries, "animated": (True,)} if result.videos else {}
    shown |= {"with_drafts": result.with_drafts} if result.with_drafts else {}
    given = (latent or ExecutionBlocker(None) for latent in latents)
    return io.NodeOutput(*given, video, report, ui={**shown, "report": [report]})


def sample(sampling: Any, hidden: Any, inputs: dict[str, Any]) -> io.NodeOutput:
    from sparsp_core.sampling import shots
    from sparsp_core.sampling.run import run

    result = run(shots.jobs(sampling, output_settings(hidden, inputs), **inputs))
    return node_output(result, result.latent)
