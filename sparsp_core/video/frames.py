"""Frames as bytes."""

import torch


def to_bytes(frames: torch.Tensor) -> torch.Tensor:
    """[..., 3 or more] in 0..1 to [..., 3] in 0..255."""
    return (frames[..., :3] * 255).round_().clamp_(0, 255).to(torch.uint8)
