"""A model's patch set, pickled for the workers and digested for the journal."""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparsp_core.patches import kernels, rules, titles, variables
from sparsp_core.patches.find import Found
from sparsp_core.patches.model_patches import ModelPatches
from sparsp_core.patches.patch_set import PatchSet

if TYPE_CHECKING:
    from sparsp_core.patches.pickles import Pickled


def _named(kind: str, patch: Any) -> bool:
    return titles.name(patch) == kind


def blamed(patch_set: PatchSet, fails: Callable[[PatchSet], bool]) -> list[Any]:
    """Returns the patches that fail when they are alone, or else all of them."""
    kinds = {titles.name(patch): patch for patch in patch_set.patches}
    if len(kinds) == 1:
        return patch_set.patches
    return [
        one for kind, one in kinds.items() if fails(patch_set.only(functools.partial(_named, kind)))
    ] or patch_set.patches


def pack(model: ModelPatches, patch_set: PatchSet) -> "Pickled":
    try:
        from sparsp_core.patches.pickles import Pickled
    except ModuleNotFoundError:
        fix = "Install SparSP's requirements.txt into ComfyUI's Python."
        raise rules.unfit(patch_set.patches, "needs the cloudpickle package to reach the workers", fix) from None

    def pickled(part: PatchSet) -> Pickled:
        """Pickles the patches with what their code reads on the network's modules and in installed libraries."""
        part = dataclasses.replace(
            part, objects={path: kernels.replaced(patch) for path, patch in part.objects.items()}
        )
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

    def fails(part: PatchSet) -> bool:
        try:
            return not pickled(part)
        except Exception:
            return True

    try:
        return pickled(patch_set)
    except Exception as error:  # a patch's objects can raise anything
        raise rules.unfit(blamed(patch_set, fails), f"cannot be sent to the workers ({error})") from error


def identity(model: ModelPatches) -> tuple[tuple[Any, ...], set[str]]:
    """Returns what a digest of the MODEL's options and object patches misses, and the paths of that code's files.

    It misses the MODEL's other patches, and the code that all of them call.
    """
    options = model.patcher.model_options.get("transformer_options", {})
    patch_set, around = rules.divide(model.patcher, options, Found())[1], rules.around_calls(model.patcher)
    inner, outer = (
        pack(model, patch_set).code if patch_set else [],
        [f.__code__ for p in around for f in titles.functions(p)],
    )
    inside = [(patch_set.injections, patch_set.kernels, _files(inner))] if patch_set else []
    return (*inside, *[(around, _files(outer))] * bool(around)), {code.co_filename for code in (*inner, *outer)}


def _files(code: Iterable[types.CodeType]) -> list[bytes]:
    return [path.read_bytes() for path in sorted({Path(each.co_filename) for each in code}) if path.is_file()]
