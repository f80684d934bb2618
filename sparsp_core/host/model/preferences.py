"""The attention kernels that a model file or a LoRA file names for single modules, on hosts newer than 0.33.

ComfyUI drops them wherever an override is set, and the exchange is one. So they travel as overrides of their own.
"""

import functools
import weakref
from typing import Any

_paths: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()


def is_one(module: Any) -> bool:
    return type(module).__name__ == "ComfyAttention"


def of(patcher: Any) -> dict[str, Any]:
    """The kernels by the module that they serve. A LoRA's are object patches."""
    if patcher.model not in _paths:
        _paths[patcher.model] = {path for path, module in patcher.model.named_modules() if is_one(module)}
    paths = _paths[patcher.model] | {path for path, patch in patcher.object_patches.items() if is_one(patch)}
    kernels = {path: patcher.get_model_object(path).function for path in sorted(paths)}
    return {".".join(path.split(".")[1:-1]): kernel for path, kernel in kernels.items() if kernel}


def _attend(kernel: Any, _: Any, *args: Any, **kw: Any) -> Any:
    return kernel(*args, **kw)


def as_override(kernel: Any) -> Any:
    return functools.partial(_attend, kernel)
