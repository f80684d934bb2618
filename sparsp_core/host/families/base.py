"""What an adapter states about a family of models. docs/adapters.md is the guide."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sparsp_core.attention.settings import Published
from sparsp_core.attention.tiles import Grid
from sparsp_core.host.families.long_video import LongVideo
from sparsp_core.host.mismatch import Adapter, MismatchError
from sparsp_core.parallel.rank import Rank

Args = dict[str, Any]
Attend = Callable[..., Tensor]  # on [batch, heads, tokens, width]


@dataclass(frozen=True)
class Layer:
    """`hook` is the layer's key in patches_replace, and `modules` names what holds its weights.

    Attention inside the modules named in `self_attention` spans the ranks. Inside those in `from_shared`,
    shared queries attend to the video's keys. `methods` run the former too, beside their forward.
    """

    hook: tuple[str, int]
    modules: tuple[str, ...]
    self_attention: tuple[str, ...]
    from_shared: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()

    def joined(self, modules: Sequence[str], self_attention: Sequence[str] = ()) -> "Layer":
        """With a side layer that runs whenever this one does."""
        return replace(self, modules=(*self.modules, *modules), self_attention=(*self.self_attention, *self_attention))


class Forward:
    """One job on one worker. `args` is what the model hands to a layer's hook, always for the whole sequence.

    The state that passes from layer to layer, and on to the next stage, is `hidden`: this rank's tokens only.
    An adapter that `attends` may set `attention`, which does self-attention, given q, k, v and the host's function.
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
        """Fill in `own` and give the hidden state, from the first layer's arguments."""
        raise NotImplementedError

    def layer(self, index: int, hidden: list[Tensor], args: Args, block: Callable[[Args], Args]) -> list[Tensor]:
        return [block({**args, **self.own, self.state: hidden[0]})[self.state]]

    def leave(self, hidden: list[Tensor]) -> Any:
        """The last layer's tokens for the whole sequence, or None on the ranks that do not get them."""
        return self.rank.gather(hidden[0], 1, self.before)

    def in_order(self, tensors: Sequence[Tensor], attend: Attend) -> Tensor:
        """Attention by a function that is given these tensors for the whole sequence, and some of the heads."""
        return attend(*tensors) if self.rank.uncut else self.rank.attend_whole(tensors, attend, self.before, False)

    def among(self, span: slice, qkv: Sequence[Tensor], attend: Attend) -> Tensor:
        """Attention for a stream that is cut like the main one, but has tokens only in this span of it."""

        def inside(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            out = torch.zeros_like(q)
            out[:, :, span] = attend(q[:, :, span], k[:, :, span], v[:, :, span])
            return out

        return self.in_order(qkv, inside)


class Family(Adapter):
    classes: tuple[str, ...]  # exact names in comfy.model_base; a subclass must pass a trial first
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
        """The number of heads, and the width of each."""
        raise NotImplementedError

    def published(self, experts: int) -> Published:
        return Published()

    def long_video(self, name: str) -> LongVideo | None:
        """For the class of this name."""
        return None

    def references(self, values: Args) -> int:
        """How many of the first latents this conditioning fills with reference pictures, which are not the video."""
        return 0

    def grid(self, inputs: Args) -> Grid:
        """The video's tokens, from the inputs of a model call."""
        video = inputs["x"] if isinstance(inputs["x"], Tensor) else inputs["x"][0]
        return Grid(video.shape[2], *(math.ceil(cells / self.patch) for cells in video.shape[3:]))

    def further_tokens(self, inputs: Args) -> int:
        """At least how many tokens of references and poses attention treats like the video's.

        Dense attention needs no geometry, so there they are divided among the ranks too, and not kept by each.
        """
        return 0

    def sendable(self, inputs: Args) -> Args:
        """The inputs of a model call as plain data."""
        return inputs

    def received(self, inputs: Args) -> Args:
        """On a worker, the inputs that `sendable` was given."""
        return inputs

    def host_options(self, inputs: Args, network: Any) -> Args:
        """Plain transformer options in the place of objects that stay on the host."""
        return {}

    def adopt(self, network: Any, modules: Mapping[str, Any]) -> None:
        """Prepare a worker's network, once. `modules` also has the other stages' layers, which the network has lost."""

    def move_keys(self, network: Any, keys: Tensor, latents: int, options: Args) -> Tensor:
        """Keys as RoPE would have left them this many latents later. Only a family that `can_cache` needs it."""
        raise NotImplementedError
