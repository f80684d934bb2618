"""Wan Animate 2 Cache on the pool: each worker caches the pose's input to its own layers, for its own tokens.

The workers of a model call must agree on what is cached, or one would wait for a pose that the others skip. So that
follows from the model calls alone, which they all see in the same order, and never from a worker's free memory.
"""

import importlib
import weakref
from typing import Any

import torch
from torch import Tensor

from sparsp_core.attention.rank import Rank
from sparsp_core.models.adapter import Args
from sparsp_core.storage.fingerprint import fingerprint

CACHE, SESSION = "animate2_cache", "sparsp_session"
_SETTINGS = "sparsp_pose_memo"
_BYTES = {"int8": 1.0, "int4": 0.5}
_FREE_SHARE = 0.25  # of the memory that is free on the host; two lanes each keep their own poses


def memo_settings(inputs: Args, values: int) -> Args:
    """Returns, on the host, the options that set up the workers' caches. A pose has `values` numbers in all layers."""
    options, pose = inputs["transformer_options"], inputs["pose_latents"]
    cache, memory = options[CACHE], importlib.import_module("comfy.model_management")
    size = values * _BYTES.get(cache.dtype, pose.dtype.itemsize)
    first = "context_window" not in options and bool(options["sigmas"][0] >= options["sample_sigmas"][0])
    settings = {
        "pose": fingerprint(pose[:1]),
        "dtype": cache.dtype,
        "on_card": cache.store_device.type != "cpu",
        "poses": max(1, int(_FREE_SHARE * memory.get_free_memory(cache.store_device) / size)),
        "rounded": cache.dtype in _BYTES and not first,  # as in stock, the call that fills it is exact
    }
    return {_SETTINGS: settings}


class _Staging(dict[Any, Any]):
    """Holds the cache's staging buffers, and waits for the compute stream whenever one is added.

    Stock allocates them on that stream, and fills them on another that has not waited for it.
    """

    def __setitem__(self, shape: Any, buffers: Any) -> None:
        if buffers[0].is_cuda:
            torch.cuda.current_stream().synchronize()
        super().__setitem__(shape, buffers)


class _Kept:
    def __init__(self, settings: Args, device: torch.device) -> None:
        kind = importlib.import_module("comfy.ldm.wan.model_animate2").PoseBranchCache
        self.cache = kind(device if settings["on_card"] else None, settings["dtype"])
        self.cache._staging = _Staging()
        self.cache.select(torch.empty(1))
        weakref.finalize(self, self.cache.free)  # which unpins its memory


class PoseCache:
    """One model call's use of the pose cache. With `has_all`, the pose need not go through the layers."""

    def __init__(self, rank: Rank, inputs: Args) -> None:
        options, self._cache, self.has_all = inputs["transformer_options"], None, False
        if not (settings := options.get(_SETTINGS)) or rank.memos is None:
            return
        if rank.memos.get(SESSION) != options[SESSION]:  # another layout may have given it other layers
            rank.memos.clear()
            rank.memos[SESSION] = options[SESSION]
        poses: dict[Any, _Kept] = rank.memos.setdefault(rank.model_call.workers, {})
        key, self._rounded = (settings["pose"], rank.model_call.spread), settings["rounded"]
        self.has_all = key in poses and (self._rounded or settings["dtype"] not in _BYTES)
        kept = poses.pop(key, None)
        while kept is None and len(poses) >= settings["poses"]:
            del poses[next(iter(poses))]
        self._fills = kept is None
        poses[key] = kept or _Kept(settings, rank.link.device)
        self._cache = poses[key].cache

    def keep(self, layer: int, pose: Tensor) -> None:
        if self._cache and self._fills:
            self._cache.put(layer, pose)

    def recall(self, layer: int, like: Tensor, have_exact: bool) -> Tensor | None:
        """Returns the cached pose for this layer, if it is to be used. Its rounding is the same on a hit and a miss."""
        if not self._cache or (have_exact and not self._rounded):
            return None
        pose = self._cache.take(layer, like.device, like.dtype, len(like))
        self._cache.prefetch(layer + 1, like.device, like.dtype)
        return pose
