"""The shapes that the Triton kernel can take. Which is fastest differs from card to card, so each card times them."""

from typing import NamedTuple


class Shape(NamedTuple):
    """A launch configuration: one program's queries, the keys that it takes at a time, and Triton's two options."""

    queries: int
    keys: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys}, {self.warps} warps, {self.stages} stages"

    def least_shared_bytes(self, width: int) -> int:
        """A lower bound on the shared memory needed. If Triton needs too much, it refuses and the shape is skipped."""
        return 2 * width * (self.queries + 2 * self.keys * (self.stages - 1))


SHAPES = (
    Shape(128, 128, 8, 3),
    Shape(128, 64, 8, 3),
    Shape(128, 64, 4, 2),
    Shape(64, 64, 4, 3),
    Shape(64, 64, 4, 2),
    Shape(64, 32, 4, 2),
)


def fitting(tile_sizes: tuple[int, int], width: int, shared_bytes: int) -> list[Shape]:
    """The shapes that are no larger than a pattern's tiles and leave room in a card's shared memory."""
    return [
        shape
        for shape in SHAPES
        if shape.queries <= tile_sizes[0]
        and shape.keys <= tile_sizes[1]
        and shape.least_shared_bytes(width) < shared_bytes
    ]
