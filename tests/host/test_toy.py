"""The trained toy, with the defaults."""

import random

import pytest
import torch

from sparsp_core import toy
from testkit import toy_clips
from testkit.toy_measures import track
from tests.host.kit import empty, job, node, ours


@pytest.mark.parametrize("direction", toy.DIRECTIONS)
def test_its_shape_moves_as_the_prompt_says(direction):
    model, prompt = node("UNETLoader", unet_name=toy.MODEL_FILE.name), node("SparSPToyPrompt", direction=direction)[0]
    samples = ours(job(model, empty(21, 8, 8, batch=2), positive=prompt, cfg=1.0, steps=12)).samples
    steps = track(model.model.process_latent_in(samples))[1]
    assert (steps.mean((0, 1)) - 16 * torch.tensor(toy.DIRECTIONS[direction])).norm() < 6


def test_a_minute_from_an_image_keeps_its_colours_and_keeps_moving(vae):
    random.seed(1)
    start = toy_clips.render(toy_clips.Scene("yellow", "square", "right"), 1)
    model = node("UNETLoader", unet_name=toy.IMAGE_MODEL_FILE.name)
    positive, negative = node("SparSPToyPrompt", colour=toy.ANY, shape=toy.ANY)
    sizes = {"width": 64, "height": 64, "seconds": 60, "start_image": (start.movedim(0, -1) + 1) / 2}
    positive, negative, latent = node("SparSPWanLongVideo", positive=positive, negative=negative, vae=vae, **sizes)
    inputs, wanted = (
        job(model, latent, positive=positive, negative=negative, cfg=1.0, steps=4),
        track(toy_clips.to_latents(start)[None])[0],
    )
    colours, steps = track(model.model.process_latent_in(ours(inputs).samples))
    assert (colours[:, -13:] - wanted).abs().mean() < 0.06
    assert (steps - torch.tensor([16, 0])).norm(dim=2).quantile(0.9) < 8
    adrift = ours(inputs, blocks=node("SparSPBlocks", anchor="off")).samples
    assert (track(model.model.process_latent_in(adrift))[0][:, -13:] - wanted).abs().mean() > 0.06
