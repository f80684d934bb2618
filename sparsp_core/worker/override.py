"""ComfyUI's attention override, which sends a layer's self-attention through this rank's exchange."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsp_core.attention.rank import Rank
from sparsp_core.models.adapter import Forward, Layer
from sparsp_core.patches.kernels import KERNEL

# What follows q, k and v in the signature of every attention function of ComfyUI.
_BY_POSITION = ("heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape")


class AttentionWatch:
    """Tracks which kind of attention module is running, since the override itself is not told."""

    def __init__(self) -> None:
        self.inside: str | None = None
        self.overridden = False  # whether the override has been seen to work
        self.entered = False  # whether a self-attention has begun since this was cleared
        self.kernels: list[Any] = []  # what files name for the modules that are running, as overrides
        self._default: Any = None

    def follow(self, network: Any, layer: Layer) -> None:
        for kind, names in (("self", layer.self_attention), ("from_shared", layer.from_shared)):
            for module in map(network.get_submodule, names):
                module.register_forward_pre_hook(functools.partial(self._mark, kind))
                module.register_forward_hook(functools.partial(self._mark, None))
        for module in map(network.get_submodule, layer.self_attention):  # a patch may call its parts directly
            for part in module.children():
                part.register_forward_pre_hook(self._enter)
            for name in layer.methods:
                setattr(module, name, functools.partial(self._as_self_attention, module, name))

    def _as_self_attention(self, module: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self.inside = "self"
        result = getattr(type(module), name)(module, *args, **kwargs)
        self.inside = None
        return result

    @contextlib.contextmanager
    def preferring(self, module: Any, kernel: Any) -> Iterator[None]:
        def leave(*_: Any) -> None:
            self.kernels.pop()

        with (
            module.register_forward_pre_hook(lambda *_: self.kernels.append(kernel)),
            module.register_forward_hook(leave, always_call=True),
        ):
            try:
                yield
            finally:
                self.kernels.clear()

    @contextlib.contextmanager
    def by_default(self, kernel: Any) -> Iterator[None]:
        earlier, self._default = self._default, kernel
        try:
            yield
        finally:
            self._default = earlier

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Forget which modules are running while another micro-batch has its turn."""
        inside, kernels, self.inside, self.kernels = self.inside, self.kernels, None, []
        try:
            yield
        finally:
            self.inside, self.kernels = inside, kernels

    @property
    def kernel(self) -> Any:
        return self.kernels[-1] if self.kernels else self._default

    def _enter(self, *_: Any) -> None:
        self.entered = True

    def _mark(self, kind: str | None, *_: Any) -> None:
        self.inside = kind


class AttentionArgs:
    """A call of ComfyUI's attention, with `qkv` as [batch, heads, tokens, width]. `user` is the workflow's override."""

    def __init__(
        self, stock: Callable[..., Tensor], user: Any, qkv: Sequence[Tensor], args: Sequence[Any], kw: dict[str, Any]
    ) -> None:
        user = (kw.get("transformer_options") or {}).get(KERNEL, user)
        self.patched = user is not None
        self.function = functools.partial(user, stock) if self.patched else stock
        self.as_it_came = functools.partial(self.function, *qkv, *args, **kw)
        self.options = kw | dict(zip(_BY_POSITION, args, strict=False))
        self._given, self._by_position, self._heads = qkv, bool(args), self.options.pop("heads")
        self.mask: Tensor | None = self.options.pop("mask", None)
        self._split, self._stay_split = self.options.get("skip_reshape"), self.options.get("skip_output_reshape")

    @property
    def qkv(self) -> list[Tensor]:
        return [x if self._split else x.unflatten(2, (self._heads, -1)).transpose(1, 2) for x in self._given]

    def masks(self, before: int, count: int) -> bool:
        """Whether the call's mask is more than a bias on the shared keys, which is all that an exchange can follow."""
        if self.mask is None:
            return False
        video = self.mask[..., before : before + count]
        return math.prod(self.mask.shape[1:-1]) > 1 or bool((~video if video.dtype == torch.bool else video).any())

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, **changes: Any) -> Tensor:
        """Makes the same call on other tensors, in the same form, since an override may know only its model's."""
        heads, options = q.shape[1], self.options | changes | ({} if mask is None else {"mask": mask})
        given = [x if self._split else x.transpose(1, 2).flatten(2) for x in (q, k, v)]
        out = (
            self.function(*given, heads, **options)
            if self._by_position
            else self.function(*given, heads=heads, **options)
        )
        return out if self._stay_split else out.unflatten(2, (heads, -1)).transpose(1, 2)

    def result(self, out: Tensor) -> Tensor:
        return out if self._stay_split else out.transpose(1, 2).flatten(2)


@dataclass(frozen=True)
class Override:
    """One model call's attention override. `layer` gives the running layer; the `user`'s override serves if dense."""

    watch: AttentionWatch
    rank: Rank
    forward: Forward
    layer: Callable[[], int]
    user: Any = None
    whole: bool = False  # whether every dense call takes whole sequences, also with no override

    def _shared_bias(self, mask: Tensor | None, k: Tensor, before: int) -> Tensor | None:
        """Returns the shared keys' bias from a mask of one value per key. No supported model masks the video's keys."""
        if mask is None:
            return None
        if not mask.numel() == mask.shape[-1] == k.shape[1]:
            raise RuntimeError(
                f"Attention was given a mask of shape {tuple(mask.shape)} for {k.shape[1]} keys, and SparSP can only "
                "split a mask with one value for each key. Remove the node that adds the mask, or run without SparSP."
            )
        bias = torch.cat([mask.flatten()[:before], mask.flatten()[before + self.rank.carried :]])
        if bias.dtype == torch.bool:
            return k.new_zeros(len(bias)).masked_fill_(~bias, torch.finfo(k.dtype).min / 2)
        return bias

    def _exchanged(self, asked: AttentionArgs, qkv: list[Tensor], mask: Tensor | None) -> Tensor:
        """Runs one batch item's attention through the exchange, on tensors of [heads, tokens, width]."""
        scale = asked.options.get("scale")
        if scale is not None and not math.isclose(factor := scale * qkv[0].shape[2] ** 0.5, 1):
            qkv[0] = qkv[0] * factor  # so that every kernel and every pattern can assume the usual scale
        options = {name: value for name, value in asked.options.items() if name != "scale"}
        options |= {"skip_reshape": True, "skip_output_reshape": True}

        def dense(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
            mask = None if bias is None else bias[None, None]
            if asked.patched:
                return asked.attend(q[None], k[None], v[None], mask, **({} if scale is None else {"scale": None}))[0]
            return asked.function(q[None], k[None], v[None], len(q), mask=mask, **options)[0]

        if self.watch.inside == "from_shared":
            return self.rank.attend_from_shared(qkv, dense, self._shared_bias(mask, qkv[1], 0))
        before = self.forward.before
        bias = self._shared_bias(mask, qkv[1], before)
        return self.rank.attend(qkv, self.layer(), dense, before, bias, self.forward.guide_bias)

    def _whole(self, asked: AttentionArgs) -> Tensor:
        rank, shared, mask = self.rank, self.watch.inside == "from_shared", asked.mask
        before = 0 if shared else self.forward.before
        if self.forward.guide_bias is not None:
            raise RuntimeError("guide frames weaker than 1 are attended in parts")
        if mask is not None:
            video = mask[..., before : before + 1].expand(*mask.shape[:-1], rank.grid.tokens)
            mask = torch.cat([mask[..., :before], video, mask[..., before + rank.carried :]], -1)
        return rank.attend_whole(asked.qkv, functools.partial(asked.attend, mask=mask), before, shared)

    def __call__(self, stock: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, *args: Any, **kw: Any) -> Tensor:
        asked, call = AttentionArgs(stock, self.user or self.watch.kernel, (q, k, v), args, kw), self.rank.model_call
        if self.watch.inside == "self" and self.forward.attention:
            self.watch.overridden = True
            return asked.result(self.forward.attention(asked.qkv, asked.attend))
        if self.watch.inside is None or self.rank.stock:
            return asked.as_it_came()
        self.watch.overridden = True
        ours = self.watch.inside == "self" and (self.rank.is_sparse(self.layer()) or call.keep or call.use)
        if (asked.patched or self.whole) and not ours:
            return asked.result(self._whole(asked))
        qkv, mask = asked.qkv, asked.mask
        masks = mask.split(1) if mask is not None and len(mask) == len(q) else [mask] * len(q)
        outs = [self._exchanged(asked, [x[row] for x in qkv], masks[row]) for row in range(len(q))]
        return asked.result(outs[0][None] if len(outs) == 1 else torch.stack(outs))
