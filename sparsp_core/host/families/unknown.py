"""An architecture with no adapter. It counts as one layer, so each worker holds all of it and takes whole jobs."""

import math
from typing import Any

from torch import Tensor

from sparsp_core import limits
from sparsp_core.attention.tiles import Grid
from sparsp_core.host.families.base import Args, Family, Forward, Layer


class Unknown(Family):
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
        """It only sizes the job for the planner."""
        x = inputs["x"] if isinstance(inputs["x"], Tensor) else inputs["x"][0]
        return Grid(1, 1, min(math.ceil(math.prod(x.shape[2:]) / self.patch**2), limits.WINDOW_TOKENS))
