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
from sparsp_core.patches import variables
from sparsp_core.patches.find import Found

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
        """With what its code reads on the network's modules and in installed libraries."""
        part = dataclasses.replace(part, objects={path: sage.replaced(patch) for path, patch in part.objects.items()})
        packed = Pickled(part, model.names, id)
        used, written = variables.of_libraries(packed.imported, packed.words)
        settings = [each for each in used if variables.is_set(each) and not variables.is_cache(each, written)]
        more = [
            (each.owner["__name__"] if type(each.owner) is dict else each.owner, each.name, each.value)
            for each in settings
        ]
        if not ((added := model.finder.added(model.modules, packed.code)) or more):
            return packed
        return Pickled(dataclasses.replace(part, added=added, variables=part.variables + more), model.names, id)

    def fails(part: Parcel) -> bool:
        try:
            return not pickled(part)
        except Exception:
            return True

    try:
        return pickled(parcel)
    except Exception as error:  # a patch's objects can raise anything
        raise patches.unfit(blamed(parcel, fails), f"cannot be sent to the workers ({error})") from error


def identity(model: Model) -> tuple[tuple[Any, ...], set[str]]:
    """What a digest of the MODEL's options and object patches misses: its other patches, and the code that all call.

    Also the paths of that code's files.
    """
    options = model.patcher.model_options.get("transformer_options", {})
    parcel, around = patches.divide(model.patcher, options, Found())[1], patches.around_calls(model.patcher)
    inner, outer = pack(model, parcel).code if parcel else [], [f.__code__ for p in around for f in titles.functions(p)]
    inside = [(parcel.injections, parcel.kernels, _files(inner))] if parcel else []
    return (*inside, *[(around, _files(outer))] * bool(around)), {code.co_filename for code in (*inner, *outer)}


def _files(code: Iterable[types.CodeType]) -> list[bytes]:
    return [path.read_bytes() for path in sorted({Path(each.co_filename) for each in code}) if path.is_file()]
