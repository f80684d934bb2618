"""Frames as bytes."""

import torch


def to_bytes(frames: torch.Tensor) -> torch.Tensor:
    """[..., 3] in 0..1 to 0..255."""
    return (frames * 255).round_().clamp_(0, 255).to(torch.uint8)


def bt709_planes(frames: torch.Tensor) -> torch.Tensor:
    """The Y, U and V values that a file should hold for [frames, height, width, 3] in 0..1, from the standard."""
    red, green, blue = frames.clamp(0, 1).unbind(-1)
    luma = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    chroma = torch.nn.functional.avg_pool2d(torch.stack([(blue - luma) / 1.8556, (red - luma) / 1.5748], 1), 2)
    return torch.cat([16 + 219 * luma.flatten(1), 128 + 224 * chroma.flatten(1)], 1)
