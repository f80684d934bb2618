"""The base classes of an adapter, which splits a family of models across workers. See docs/contributing/models.md."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sparsp_core import limits
from sparsp_core.attention.rank import Rank
from sparsp_core.attention.settings import AttentionDefaults
from sparsp_core.attention.tiles import Grid
from sparsp_core.models.long_video import LongVideo
from sparsp_core.models.mismatch import Adapter, MismatchError

OVERRIDE = "optimized_attention_override"

Args = dict[str, Any]
Attend = Callable[..., Tensor]  # on [batch, heads, tokens, width]


@dataclass(frozen=True)
class Layer:
    """One transformer layer: its key in `patches_replace` (`hook`) and the `modules` that hold its weights.

    Attention inside the modules named in `self_attention` spans the ranks. Inside those in `from_shared`, shared
    queries attend to the video's keys. `methods` are those, besides `forward`, that also run self-attention.
    """

    hook: tuple[str, int]
    modules: tuple[str, ...]
    self_attention: tuple[str, ...]
    from_shared: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()

    def joined(self, modules: Sequence[str], self_attention: Sequence[str] = ()) -> "Layer":
        """Returns this layer with the modules of a side layer that runs whenever it does."""
        return replace(self, modules=(*self.modules, *modules), self_attention=(*self.self_attention, *self_attention))


class Forward:
    """One model call on one worker, which runs the layers on this rank's tokens.

    `args` is what the model hands to a layer's hook, always for the whole sequence. `hidden`, which passes from layer
    to layer and on to the next stage, has this rank's tokens only. An adapter that `attends` may set `attention`, which
    does self-attention, given q, k, v and the host's function.
    """

    state = "img"  # the hook's name for the tokens
    shared_streams: tuple[int, ...] = ()  # those of `hidden` that every rank has whole
    attends = False

    def __init__(self, network: Any, rank: Rank, inputs: Args) -> None:
        self.network, self.rank, self.inputs = network, rank, inputs
        self.own: Args = {}  # this rank's part of the arguments that have an entry for each token
        self.before = 0  # shared tokens ahead of the video in self-attention
        self.guide_bias: Tensor | None = None
        self.attention: Callable[[Sequence[Tensor], Attend], Tensor] | None = None

    def enter(self, args: Args) -> list[Tensor]:
        """Fills in `own` and returns the hidden state, from the first layer's arguments."""
        raise NotImplementedError

    def layer(self, index: int, hidden: list[Tensor], args: Args, block: Callable[[Args], Args]) -> list[Tensor]:
        return [block({**args, **self.own, self.state: hidden[0]})[self.state]]

    def patched(self, patch: Any, extra: Args) -> Callable[[Args], Args]:
        """Returns the layer under a patch that a node has put in its place."""
        return lambda args: patch(args, extra)

    def leave(self, hidden: list[Tensor]) -> Any:
        """Gathers the last layer's tokens for the whole sequence. Returns None on the ranks that do not get them."""
        return self.rank.gather(hidden[0], 1, self.before)

    def in_order(self, tensors: Sequence[Tensor], attend: Attend) -> Tensor:
        """Runs `attend` on these tensors for the whole sequence, in its order, and for some of the heads."""
        return attend(*tensors) if self.rank.uncut else self.rank.attend_whole(tensors, attend, self.before, False)

    def among(self, span: slice, qkv: Sequence[Tensor], attend: Attend) -> Tensor:
        """Runs attention for a stream that is cut like the main one, but has tokens only in this span of it."""

        def inside(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            out = torch.zeros_like(q)
            out[:, :, span] = attend(q[:, :, span], k[:, :, span], v[:, :, span])
            return out

        return self.in_order(qkv, inside)


class ModelAdapter(Adapter):
    """Describes one family of models: its layers, its tokens and its inputs."""

    classes: tuple[str, ...]  # exact names in comfy.model_base; a subclass must pass validation first
    forward: type[Forward]
    patch: int = 2  # latent cells along each side of a token
    prompt_side: str  # a regular expression for a layer's linear modules that see no video tokens
    weighted_calls: tuple[str, ...] = ()  # methods with weights that the host calls outside the forward
    dense_only = False  # whether the sparse patterns do not fit its attention

    def _unfit(self, error: Exception) -> Exception:
        return MismatchError(" or ".join(self.classes) or "model", error)

    def layers(self, network: Any) -> list[Layer]:
        raise NotImplementedError

    def attention_shape(self, network: Any) -> tuple[int, int]:
        """Returns the number of attention heads, and the width of each."""
        raise NotImplementedError

    def published(self, experts: int) -> AttentionDefaults:
        return AttentionDefaults()

    def long_video(self, name: str) -> LongVideo | None:
        """Returns the long-video settings for the model class of this name, or None if it has none."""
        return None

    def references(self, values: Args) -> int:
        """Returns how many of the first latents this conditioning fills with reference pictures instead of video."""
        return 0

    def grid(self, inputs: Args) -> Grid:
        """Returns the grid of the video's tokens, from the inputs of a model call."""
        video = inputs["x"] if isinstance(inputs["x"], Tensor) else inputs["x"][0]
        return Grid(video.shape[2], *(math.ceil(cells / self.patch) for cells in video.shape[3:]))

    def further_tokens(self, inputs: Args) -> int:
        """Returns a lower bound on the tokens of references and poses that attention treats like the video's.

        Dense attention needs no geometry, so there they are divided among the ranks too, and not kept by each.
        """
        return 0

    def sendable(self, inputs: Args) -> Args:
        """Returns the inputs of a model call as plain data."""
        return inputs

    def received(self, inputs: Args) -> Args:
        """Rebuilds, on a worker, the inputs that `sendable` was given."""
        return inputs

    def host_options(self, inputs: Args, network: Any) -> Args:
        """Returns plain transformer options that replace objects which stay on the host."""
        return {}

    def adopt(self, network: Any, modules: Mapping[str, Any]) -> None:
        """Prepares a worker's network, once. `modules` also has the other stages' layers, which the network lacks."""

    def move_keys(self, network: Any, keys: Tensor, latents: int, options: Args) -> Tensor:
        """Returns the keys as RoPE would rotate them this many latents later. Only needed with `can_cache`."""
        raise NotImplementedError


class GenericAdapter(ModelAdapter):
    """Treats a model that has no adapter of its own as a single layer, which is never split."""

    classes = ()
    forward = Forward
    prompt_side = r"(?!)"
    weighted_calls = ("preprocess_text_embeds",)
    dense_only = True

    def layers(self, network: Any) -> list[Layer]:
        return [Layer(("", 0), ("",), ())]

    def attention_shape(self, network: Any) -> tuple[int, int]:
        return 1, 128

    def grid(self, inputs: Args) -> Grid:
        """Returns a rough grid, which only tells the planner the size of a model call."""
        x = inputs["x"] if isinstance(inputs["x"], Tensor) else inputs["x"][0]
        return Grid(1, 1, min(math.ceil(math.prod(x.shape[2:]) / self.patch**2), limits.WINDOW_TOKENS))
