"""The toy model's vocabulary, which stands in for a text encoder."""

from pathlib import Path

import torch

WEIGHTS = Path(__file__).resolve().parent.parent / "toy"
MODEL_FILE = WEIGHTS / "diffusion_models" / "sparsp_toy_wan.safetensors"
IMAGE_MODEL_FILE = WEIGHTS / "diffusion_models" / "sparsp_toy_wan_i2v.safetensors"
VAE_FILE = WEIGHTS / "vae" / "sparsp_toy_vae.safetensors"

ANY = "any"
COLOURS = {
    "red": (1.0, 0.2, 0.15),
    "green": (0.2, 0.95, 0.3),
    "blue": (0.3, 0.55, 1.0),
    "yellow": (1.0, 0.9, 0.15),
    "magenta": (1.0, 0.3, 0.9),
    "white": (0.97, 0.97, 0.97),
}
SHAPES = ("circle", "square", "diamond")
DIRECTIONS = {"right": (1, 0), "left": (-1, 0), "down": (0, 1), "up": (0, -1)}
WORDS = (ANY, *COLOURS, *SHAPES, *DIRECTIONS)
TEXT_WIDTH = 4096


def embed(colour: str, shape: str, direction: str) -> torch.Tensor:
    """Returns a toy prompt as three one-hot tokens, shaped like the output of Wan's text encoder: [1, 3, 4096]."""
    words = torch.tensor([[WORDS.index(word) for word in (colour, shape, direction)]])
    return torch.nn.functional.one_hot(words, TEXT_WIDTH).float()
