"""Tells whose code something is: ComfyUI's with what it runs on, an installed library's, or a pack's."""

import ast
import dis
import functools
import linecache
import re
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import comfy.cli_args

_COMFYUI = Path(comfy.cli_args.__file__).parents[1]
_OF_COMFYUI = (
    "comfy comfy_aimdo comfy_api comfy_execution comfy_extras comfy_kitchen sparsp_core torch torchaudio torchsde "
    "torchvision triton einops numpy scipy safetensors transformers kornia PIL av aiohttp psutil tqdm typing_extensions"
)
_STOCK = {*sys.stdlib_module_names, *_OF_COMFYUI.split()}
_ASSIGNMENT = re.compile(r"""(?:\.(\w+)|["'](\w+)["']\]) *[-+*/|&]?=(?!=)|setattr\([^"']*["'](\w+)""")
COMPUTED = object()


@functools.cache
def _is_stock(name: str, file: str) -> bool:
    return name.partition(".")[0] in _STOCK or Path(file).parent in (_COMFYUI, _COMFYUI / "comfy_extras")


def is_stock(names: Mapping[str, Any]) -> bool:
    """Whether the module with these globals is part of ComfyUI, of what it runs on, or of this pack's core."""
    return _is_stock(names.get("__name__") or "", names.get("__file__") or "")


def is_by_value(names: Mapping[str, Any]) -> bool:
    """Whether a module must be pickled by value: ComfyUI names a pack after its path, so no worker can import it."""
    root = (names.get("__name__") or "").partition(".")[0]
    return root != "sparsp_core" and (
        not root.isidentifier() or "custom_nodes" in Path(names.get("__file__") or "").parts
    )


def globals_of(thing: Any) -> Mapping[str, Any]:
    """Returns the globals of the module that defines a function or a class, or a module's own."""
    if isinstance(thing, types.FunctionType):
        return thing.__globals__
    module = thing if isinstance(thing, types.ModuleType) else sys.modules.get(thing.__module__)
    return vars(module) if module else {"__name__": thing.__module__}


@functools.cache
def _instructions(code: types.CodeType) -> list[tuple[str, Any]]:
    inner = [
        each for constant in code.co_consts if isinstance(constant, types.CodeType) for each in _instructions(constant)
    ]
    return [(each.opname, each.argval) for each in dis.get_instructions(code)] + inner


@functools.cache
def words(code: types.CodeType, *operations: str) -> tuple[str, ...]:
    """The names and strings that this code and its inner functions use, in these `operations` if any are given."""
    used = (word for name, word in _instructions(code) if name in operations or not (operations or "FAST" in name))
    return tuple(
        dict.fromkeys(word for word in used if isinstance(word, str) and word.replace(".", "_").isidentifier())
    )


def assigned(code: types.CodeType) -> set[str]:
    """The globals and attributes that this code sets, and all that it names if it sets anything by key or by name."""
    by_key = any(name == "STORE_SUBSCR" or word in ("setattr", "setdefault") for name, word in _instructions(code))
    return set(words(code) if by_key else words(code, "STORE_GLOBAL", "STORE_ATTR"))


@functools.lru_cache(1)
def _assigned_by_packs(module_count: int) -> set[str]:
    modules = (getattr(each, "__dict__", {}) for each in list(sys.modules.values()))
    files = {names.get("__file__") or "" for names in modules if is_by_value(names)}
    sources = ("".join(linecache.getlines(file)) for file in files if file.endswith(".py"))
    return {"".join(groups) for source in sources for groups in _ASSIGNMENT.findall(source)}


def is_assigned_by_a_pack(name: str) -> bool:
    """Whether the source of any loaded pack sets an attribute or a key of this name."""
    return name in _assigned_by_packs(len(sys.modules))


@functools.cache
def _literals(file: str) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}

    def visit(node: Any, prefix: str) -> None:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.Assign | ast.AnnAssign) and child.value:
                try:
                    value = ast.literal_eval(child.value)
                except (ValueError, TypeError):
                    value = COMPUTED
                for target in getattr(child, "targets", None) or [getattr(child, "target", None)]:
                    for name in (each.id for each in ast.walk(target or child) if isinstance(each, ast.Name)):
                        found.setdefault(prefix + name, []).append(value if isinstance(target, ast.Name) else COMPUTED)
            elif isinstance(child, ast.alias):
                found.setdefault(prefix + (child.asname or child.name), []).append(COMPUTED)
            elif not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
                visit(child, f"{prefix}{child.name}." if isinstance(child, ast.ClassDef) else prefix)

    visit(ast.parse("".join(linecache.getlines(file))), "")
    return found


def at_import(owner: Any, name: str) -> list[Any]:
    """The values that its source gives a module's global or a class's attribute: literals, or COMPUTED."""
    names = owner if isinstance(owner, dict) else globals_of(owner)
    file, prefix = names.get("__file__") or "", "" if names is owner else f"{owner.__qualname__}."
    return _literals(file).get(prefix + name, []) if file.endswith(".py") else [COMPUTED]
