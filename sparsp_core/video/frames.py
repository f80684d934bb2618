"""Converts frames from floating point to bytes."""

import torch


def to_bytes(frames: torch.Tensor) -> torch.Tensor:
    """Converts [..., 3] in 0..1 to bytes in 0..255."""
    return (frames * 255).round_().clamp_(0, 255).to(torch.uint8)


def to_flagged_bytes(frames: torch.Tensor) -> torch.Tensor:
    """As `to_bytes`, with one more column that is 255 in each row that has NaN or infinity. Those values become 0.

    So the finding travels with the frames, and nothing waits for a card to report it.
    """
    flagged = frames.new_empty((*frames.shape[:-2], frames.shape[-2] + 1, frames.shape[-1]), dtype=torch.uint8)
    flagged[..., :-1, :] = (frames * 255).nan_to_num_(0, 0, 0).round_().clamp_(0, 255)
    flagged[..., -1, :] = 255 * ~frames.sum(-2).isfinite()
    return flagged


def without_flags(flagged: torch.Tensor) -> tuple[torch.Tensor, int | None]:
    """Splits [batch, frames, height, width + 1, 3] into its pixels and the first frame that had NaN or infinity."""
    broken = flagged[..., -1, :].movedim(1, 0).flatten(1).any(1).nonzero()
    return flagged[..., :-1, :], int(broken[0]) if len(broken) else None


def without_nan(frames: torch.Tensor) -> tuple[torch.Tensor, int | None]:
    """As `without_flags`, for floats. NaN and infinity become 0."""
    broken = (~frames.sum((0, 2, 3, 4)).isfinite()).nonzero()
    return (frames.nan_to_num(0, 0, 0), int(broken[0])) if len(broken) else (frames, None)


def bt709_planes(frames: torch.Tensor) -> torch.Tensor:
    """The Y, U and V values that a file should hold for [frames, height, width, 3] in 0..1, from the standard."""
    red, green, blue = frames.clamp(0, 1).unbind(-1)
    luma = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    chroma = torch.nn.functional.avg_pool2d(torch.stack([(blue - luma) / 1.8556, (red - luma) / 1.5748], 1), 2)
    return torch.cat([16 + 219 * luma.flatten(1), 128 + 224 * chroma.flatten(1)], 1)
