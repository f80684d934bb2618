"""A model's parcel of patches, pickled for the workers and digested for the journal."""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparsp_core.host.model import patches, sage, titles
from sparsp_core.host.model.model import Model
from sparsp_core.host.model.parcel import Parcel

if TYPE_CHECKING:
    from sparsp_core.host.model.pickles import Pickled


def _named(kind: str, patch: Any) -> bool:
    return titles.name(patch) == kind


def blamed(parcel: Parcel, fails: Callable[[Parcel], bool]) -> list[Any]:
    """The patches that fail when they are alone, or else all."""
    kinds = {titles.name(patch): patch for patch in parcel.patches}
    if len(kinds) == 1:
        return parcel.patches
    return [one for kind, one in kinds.items() if fails(parcel.only(functools.partial(_named, kind)))] or parcel.patches


def pack(model: Model, parcel: Parcel) -> "Pickled":
    try:
        from sparsp_core.host.model.pickles import Pickled
    except ModuleNotFoundError:
        fix = "Install SparSP's requirements.txt into ComfyUI's Python."
        raise patches.unfit(parcel.patches, "needs the cloudpickle package to reach the workers", fix) from None

    def pickled(part: Parcel) -> Pickled:
        objects = {path: sage.replaced(patch) for path, patch in part.objects.items()}
        return Pickled(dataclasses.replace(part, objects=objects), model.names, id)

    def fails(part: Parcel) -> bool:
        try:
            return not pickled(part)
        except Exception:
            return True

    try:
        return pickled(parcel)
    except Exception as error:  # a patch's objects can raise anything
        raise patches.unfit(blamed(parcel, fails), f"cannot be sent to the workers ({error})") from error


def settings(model: Model, parcel: Parcel, packed: "Pickled") -> dict[str, dict[str, Any]]:
    """Nodes leave their settings on the modules that they patch."""
    named = (packed.named | {path.rpartition(".")[0] for path in parcel.objects}) & model.modules.keys()
    return {
        name: {key: value for key, value in vars(model.modules[name]).items() if type(value) in (bool, int, float, str)}
        for name in sorted(named)
    }


def _files(code: Iterable[Any]) -> list[bytes]:
    paths = sorted({Path(each.co_filename) for each in code if isinstance(each, types.CodeType)})
    return [path.read_bytes() for path in paths if path.is_file()]


def identity(model: Model) -> tuple[Any, ...]:
    """What a digest of the MODEL's options and object patches misses: its other patches, and the code that all call."""
    parcel = patches.divide(model.patcher, model.patcher.model_options.get("transformer_options", {}))[1]
    inside = [(parcel.injections, parcel.kernels, _files(pack(model, parcel).seen.values()))] if parcel else []
    around = patches.around_calls(model.patcher)
    code = (function.__code__ for patch in around for function in titles.functions(patch))
    return (*inside, *[(around, _files(code))] * bool(around))
