import os
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io

from sparsp_core import comfy_compat
from sparsp_core.errors import InputError
from sparsp_core.storage import takes

from .sockets import CATEGORY


def _listed() -> list[str]:
    """The takes in the output and input folders, newest first, named as ComfyUI's loaders name files."""
    roots = {" [output]": Path(folder_paths.get_output_directory()), "": Path(folder_paths.get_input_directory())}
    found = {
        f"{path.relative_to(root).as_posix()}{mark}": path.lstat().st_mtime
        for mark, root in roots.items()
        for path in root.rglob(f"*{takes.SUFFIX}")
    }
    return sorted(found, key=lambda name: -found[name])


def _path(take: str) -> Path:
    name, folder = folder_paths.annotated_filepath(str(take).strip().replace("\\", "/"))
    for root in [folder] if folder else [folder_paths.get_input_directory(), folder_paths.get_output_directory()]:
        path = Path(os.path.abspath(Path(root, name)))  # noqa: PTH100 (a linked folder inside is the user's own)
        if path.is_relative_to(Path(root).absolute()) and path.suffix.lower() == takes.SUFFIX and path.is_file():
            return path
    raise InputError(f"There is no take {take!r} in the output or input folder. Put the {takes.SUFFIX} file there.")


class SparSPLoadTake(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SparSPLoadTake",
            display_name="SparSP Load Take",
            category=CATEGORY,
            description="The latents of a video that a SparSP sampler saved, to redo, extend or export it.",
            inputs=[io.Combo.Input("take", _listed(), tooltip="The file beside the video. Press R to list new ones.")],
            outputs=[io.Latent.Output(tooltip="As the sampler gave it, with its sound, frame rate and cuts.")],
        )

    @classmethod
    def validate_inputs(cls, take: str | None) -> bool | str:
        try:
            return take is None or bool(_path(take))  # None comes from a link
        except InputError as error:
            return str(error)

    @classmethod
    def fingerprint_inputs(cls, take: str) -> Any:
        return _path(take).stat().st_mtime_ns

    @classmethod
    def execute(cls, take: str) -> io.NodeOutput:
        comfy_compat.require()
        from sparsp_core.sampling.edit_list import EditList
        from sparsp_core.sampling.latents import latent_of

        streams, values = takes.read(_path(take))
        latent = values | latent_of(streams)
        try:
            EditList(latent, take)
        except (TypeError, LookupError, AttributeError) as error:
            raise InputError(f"{take} has a list of cuts that cannot be read.") from error
        return io.NodeOutput(latent)
