"""What an adapter states about a side network: one that a stock node loads from its own file and patches in."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from sparsp_core.host.families.base import Args, Family, Forward
from sparsp_core.host.families.long_video import LongVideo
from sparsp_core.host.mismatch import Adapter, MismatchError

Block = Callable[[Args], Args]


def is_a(patch: Any, name: str) -> bool:
    """By name, since ComfyUI loads its nodes' modules by their paths."""
    return type(patch).__name__ == name


def with_patches(options: Mapping[str, Any], kind: str, patches: list[Any]) -> Args:
    return {**options, "patches": {**options.get("patches", {}), kind: patches}}


class SideForward:
    """One job on one worker. Its `stream` is cut like the main one, and follows that from stage to stage."""

    def __init__(self, forward: Forward, network: Any, values: Args) -> None:
        self.forward, self.network, self.values = forward, network, values
        self.stream: Tensor | None = None

    def enter(self, args: Args) -> None:
        """See the first layer's arguments, on every stage."""

    def layer(self, index: int, block: Block, args: Args) -> Args:
        """Like a patch in the layer's place, on this rank's tokens."""
        raise NotImplementedError


class Side(Adapter):
    """Its weights go to the workers with the model's, layer by layer, and this adapter takes its patch's place."""

    name: str
    title: str
    node: str  # the stock node that patches it in
    family: type[Family]
    forward: type[SideForward]
    by_windows = False  # whether its input can be cut into the windows of a long video

    def _unfit(self, error: Exception) -> Exception:
        return MismatchError(self.title.removeprefix("the "), error)

    def take(self, options: Mapping[str, Any]) -> tuple[Args, list[Any]]:
        """Transformer options without this kind's patches, and those patches. Each has its weights in `model_patch`."""
        raise NotImplementedError

    def network(self, patch: Any, layers: int) -> Any:
        """The part of it that runs inside a model of this many layers."""
        return patch.model_patch.model

    def shape(self, network: Any) -> Args:
        """What `build` needs."""
        raise NotImplementedError

    def build(self, shape: Args, **common: Any) -> Any:
        raise NotImplementedError

    def modules(self, network: Any, layer: int) -> tuple[list[str], list[str]]:
        """Those that run with this layer, and the self-attentions among them that go through the model's exchange."""
        raise NotImplementedError

    def values(self, patch: Any, inputs: Args) -> Args | None:
        """On the host: what a model call needs of the patch, as plain data, or None if it rests in this call."""
        raise NotImplementedError

    def decisive(self, patch: Any) -> Any:
        """What of the patch decides the video, beside its weights."""
        raise NotImplementedError

    def long_video(self, video: LongVideo, patch: Any, patcher: Any) -> LongVideo:
        """The model's, as this changes it."""
        return video
