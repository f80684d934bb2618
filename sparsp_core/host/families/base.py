"""What an adapter states about a family of models. docs/adapters.md is the guide."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sparsp_core.attention.settings import Published
from sparsp_core.attention.tiles import Grid
from sparsp_core.parallel.rank import Rank

Args = dict[str, Any]


@dataclass(frozen=True)
class Layer:
    """`hook` is the layer's key in patches_replace, and `modules` names what holds its weights.

    Attention inside the modules named in `self_attention` spans the ranks. Inside those in `from_shared`,
    shared queries attend to the video's keys.
    """

    hook: tuple[str, int]
    modules: tuple[str, ...]
    self_attention: tuple[str, ...]
    from_shared: tuple[str, ...] = ()


class Forward:
    """One job on one worker. `args` is what the model hands to a layer's hook, always for the whole sequence.

    The state that passes from layer to layer, and on to the next stage, is `hidden`: this rank's tokens only.
    """

    def __init__(self, network: Any, rank: Rank, inputs: Args) -> None:
        self.network, self.rank, self.inputs = network, rank, inputs
        self.own: Args = {}  # this rank's part of the arguments that have an entry for each token
        self.before = 0  # shared tokens ahead of the video in self-attention
        self.guide_bias: Tensor | None = None

    def enter(self, args: Args) -> list[Tensor]:
        """Fill in `own` and give the hidden state, from the first layer's arguments."""
        raise NotImplementedError

    def layer(self, index: int, hidden: list[Tensor], args: Args, block: Callable[[Args], Args]) -> list[Tensor]:
        return [block({**args, **self.own, "img": hidden[0]})["img"]]

    def leave(self, hidden: list[Tensor]) -> Any:
        """The last layer's `img` for the whole sequence, or None on the ranks that do not get it."""
        return self.rank.gather(hidden[0], 1, self.before)


@dataclass(frozen=True, kw_only=True)
class LongVideo:
    """What DualParal and streaming need to know.

    `timed` gives the time axis of each conditioning value that has one, and `refused` names those that cannot be
    cut into windows. With `pins`, the model takes clean latents as they are, marked by a zero in the denoise mask.
    """

    trained_latents: int
    frames_per_latent: int
    pixels_per_cell: int
    fps: float
    timed: Mapping[str, int]
    refused: Sequence[str] = ()
    pins: bool = False
    can_cache: bool = False

    def frames(self, latents: int) -> int:
        return max(0, 1 + self.frames_per_latent * (latents - 1))


class Family:
    classes: tuple[str, ...]  # exact names in comfy.model_base; a subclass may compute anything
    forward: type[Forward]
    patch: int = 2  # latent cells along each side of a token
    prompt_side: str  # a regular expression for a layer's linear modules that see no video tokens
    weighted_calls: tuple[str, ...] = ()  # methods with weights that the host calls outside the forward

    def layers(self, network: Any) -> list[Layer]:
        raise NotImplementedError

    def attention_shape(self, network: Any) -> tuple[int, int]:
        """The number of heads, and the width of each."""
        raise NotImplementedError

    def published(self, experts: int) -> Published:
        return Published()

    def long_video(self, model: Any) -> LongVideo | None:
        return None

    def references(self, values: Args) -> int:
        """How many of the first latents this conditioning fills with reference pictures, which are not the video."""
        return 0

    def grid(self, inputs: Args) -> Grid:
        """The video's tokens, from the inputs of a model call."""
        video = inputs["x"] if isinstance(inputs["x"], Tensor) else inputs["x"][0]
        return Grid(video.shape[2], *(math.ceil(cells / self.patch) for cells in video.shape[3:]))

    def sendable(self, inputs: Args) -> Args:
        """The inputs of a model call as plain data."""
        return inputs

    def adopt(self, network: Any) -> None:
        """Prepare a worker's network, once."""

    def move_keys(self, network: Any, keys: Tensor, latents: int, options: Args) -> Tensor:
        """Keys as RoPE would have left them this many latents later. Only a family that `can_cache` needs it."""
        raise NotImplementedError
