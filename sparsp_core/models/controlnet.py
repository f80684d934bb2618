"""The base classes of an adapter for a ControlNet: any network that a stock node loads from a file and patches in."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from sparsp_core.models.adapter import Args, Forward, ModelAdapter
from sparsp_core.models.long_video import LongVideo
from sparsp_core.models.mismatch import Adapter, MismatchError

Block = Callable[[Args], Args]


def is_a(patch: Any, name: str) -> bool:
    """Whether the patch's class has this name. Names are compared, since ComfyUI loads its nodes' modules by path."""
    return type(patch).__name__ == name


def with_patches(options: Mapping[str, Any], kind: str, patches: list[Any]) -> Args:
    return {**options, "patches": {**options.get("patches", {}), kind: patches}}


class ControlNetForward:
    """A ControlNet's part of one model call on one worker.

    Its `stream` is cut like the main one, and follows that from stage to stage.
    """

    def __init__(self, forward: Forward, network: Any, values: Args) -> None:
        self.forward, self.network, self.values = forward, network, values
        self.stream: Tensor | None = None

    def enter(self, args: Args) -> None:
        """Receives the first layer's arguments, on every stage."""

    def layer(self, index: int, block: Block, args: Args) -> Args:
        """Runs one layer with the ControlNet on this rank's tokens, as a patch in the layer's place would."""
        raise NotImplementedError


class ControlNetAdapter(Adapter):
    """Replaces one kind of ControlNet's patch. Its weights go to the workers with the model's, layer by layer."""

    name: str
    title: str
    node: str  # the stock node that patches it in
    adapter: type[ModelAdapter]
    forward: type[ControlNetForward]
    by_windows = False  # whether its input can be cut into the windows of a long video

    def _unfit(self, error: Exception) -> Exception:
        return MismatchError(self.title.removeprefix("the "), error)

    def take(self, options: Mapping[str, Any]) -> tuple[Args, list[Any]]:
        """Returns the options without this kind's patches, and those patches, whose weights are in `model_patch`."""
        raise NotImplementedError

    def network(self, patch: Any, layers: int) -> Any:
        """Returns the part of the ControlNet that runs inside a model of this many layers."""
        return patch.model_patch.model

    def shape(self, network: Any) -> Args:
        """Returns the settings from which `build` makes a network like this one."""
        raise NotImplementedError

    def build(self, shape: Args, **common: Any) -> Any:
        raise NotImplementedError

    def modules(self, network: Any, layer: int) -> tuple[list[str], list[str]]:
        """Returns the modules that run with this layer, and their self-attentions that use the model's exchange."""
        raise NotImplementedError

    def values(self, patch: Any, inputs: Args) -> Args | None:
        """Returns, on the host, the plain data that a model call needs of the patch, or None if it is inactive then."""
        raise NotImplementedError

    def decisive(self, patch: Any) -> Any:
        """Returns the patch's inputs that decide the video, apart from its weights."""
        raise NotImplementedError

    def long_video(self, video: LongVideo, patch: Any, patcher: Any) -> LongVideo:
        """Returns the model's long-video settings, adjusted for this ControlNet."""
        return video
