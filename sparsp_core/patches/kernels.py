"""Patches that only choose an attention kernel. Each is sent as an attention override, as the exchange is one.

On hosts newer than 0.33, a model or LoRA file may name a kernel for single modules, which ComfyUI drops wherever an
override is set. Memory-efficient Sage patches go around the attention function, so a worker runs the module's own
forward in their place, with SageAttention as its kernel.
"""

import functools
import importlib
import types
import weakref
from typing import Any

from torch import Tensor

_paths: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()


def is_one(module: Any) -> bool:
    return type(module).__name__ == "ComfyAttention"


def of(patcher: Any) -> dict[str, Any]:
    """Returns the kernels that files name, by the path of the module that they serve. A LoRA's are object patches."""
    if patcher.model not in _paths:
        _paths[patcher.model] = {path for path, module in patcher.model.named_modules() if is_one(module)}
    paths = _paths[patcher.model] | {path for path, patch in patcher.object_patches.items() if is_one(patch)}
    kernels = {path: patcher.get_model_object(path).function for path in sorted(paths)}
    return {".".join(path.split(".")[1:-1]): kernel for path, kernel in kernels.items() if kernel}


def _attend(kernel: Any, _: Any, *args: Any, **kw: Any) -> Any:
    return kernel(*args, **kw)


def as_override(kernel: Any) -> Any:
    return functools.partial(_attend, kernel)


KERNEL = "sparsp_kernel"  # the transformer option that takes an attention override's place inside one module


def attention(stock: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Any = None, *args: Any, **kw: Any) -> Any:
    if mask is not None:
        return stock(q, k, v, heads, mask, *args, **kw)
    if not kw.get("skip_reshape"):
        q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    out = importlib.import_module("sageattention").sageattn(q, k, v, tensor_layout="HND")
    return out if kw.get("skip_output_reshape") else out.transpose(1, 2).flatten(2)


def _forward(module: Any, *args: Any, transformer_options: dict[str, Any], **kw: Any) -> Any:
    return type(module).forward(module, *args, transformer_options=transformer_options | {KERNEL: attention}, **kw)


def recognises(patch: Any) -> bool:
    return isinstance(patch, types.MethodType) and patch.__name__.endswith("_sageattn_forward")


def stands_for_one(patch: Any) -> bool:
    """Whether an object patch only chooses a kernel, before or after it is `replaced`."""
    return recognises(patch) or getattr(patch, "func", None) is _forward


def replaced(patch: Any) -> Any:
    return functools.partial(_forward, patch.__self__) if recognises(patch) else patch
