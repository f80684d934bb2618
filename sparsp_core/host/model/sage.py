"""Memory-efficient Sage patches only choose a kernel, but go around the attention function and so around the exchange.

In their place a worker runs the module's own forward, and names SageAttention as its kernel.
"""

import functools
import importlib
import types
from typing import Any

from torch import Tensor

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


def replaced(patch: Any) -> Any:
    return functools.partial(_forward, patch.__self__) if recognises(patch) else patch
