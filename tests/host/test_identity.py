"""A job's identity names its journal, so it must stay what it was when the journal was written."""

import dataclasses

import pytest
import torch

from tests.host.kit import blocks, empty, node, pool

# As release b88bb8a computed them, by pattern.
RELEASED = {
    "dense": "b2f9f04a06459042",
    "radial": "f92524af11522ad0",
    "sparge": "17a24395f3a4b71a",
    "sol": "fd885131156cd069",
}


def identity(pattern, **pool_settings):
    """Of the toy with a patch. The sampler's bytecode and the noise are left out, since they vary by machine."""
    from sparsp_core.sampling import journals
    from sparsp_core.sampling.job import VideoJob
    from sparsp_core.sampling.request import SamplerSettings, make_request
    from sparsp_core.ui.output import OutputSettings

    (model := node("UNETLoader", unet_name="sparsp_toy_wan.safetensors").clone()).add_patches(
        {"diffusion_model.head.head.bias": (torch.ones(64),)}, 0.5
    )
    sampling = dataclasses.replace(
        SamplerSettings.stock(1, 2, "euler", "simple", 1), sigmas=lambda _: torch.tensor([1, 0.5, 0])
    )
    prompt = [[torch.ones(1, 7, 4096), {}]]
    inputs = {"model": model, "positive": prompt, "negative": prompt, "latent_image": empty(9), "cfg": 2.0}
    sockets = {"pool": pool(**pool_settings), "blocks": blocks(), "attention": node("SparSPAttention", pattern=pattern)}
    job = VideoJob(request := make_request(sampling, OutputSettings(), **inputs, **sockets))
    job.asked = dataclasses.replace(request, sampling=dataclasses.replace(sampling, sampler="euler"))
    job.noise.pool = torch.zeros(1)
    return journals.identity(job, [{}])[:16]


@pytest.mark.parametrize("pattern", RELEASED)
def test_a_released_job_keeps_its_identity(pattern):
    assert identity(pattern) == RELEASED[pattern]


def test_of_the_pools_settings_only_the_links_precision_counts():
    assert identity("dense") == identity("dense", stages=2, trace=True) != identity("dense", link_precision="int8")
