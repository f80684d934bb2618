"""What a band's decode costs a card besides arithmetic. Meta tensors stand for the card's."""

import collections
from types import SimpleNamespace

import pytest
import torch

from sparsp_core.weights.hardware import Hardware
from tests.core.test_launches import CARD, Counting
from tests.host.test_vae_decode import KINDS, latents, tiny


class Echo:
    """A link that answers each message with one of the same size."""

    def __init__(self):
        self.mesh, self.request, self.check = SimpleNamespace(me=0), 0, lambda: None
        self.sent, self._latest = collections.defaultdict(list), {}

    def send(self, _, tag, tensors):
        self.sent[tag].append(sum(tensor.nbytes for tensor in tensors))
        self._latest[tag] = tensors

    def receive(self, _, tag):
        return self._latest[tag]


def first_of_two(vae, samples, units):
    """The counts and messages of a decode whose weights are on the card already, and its frames."""
    from sparsp_core.models.loading import vae_config
    from sparsp_core.pool.model_requests import Decode, VaeSplit
    from sparsp_core.weights.store import in_shared_memory
    from sparsp_core.worker.decoder import Decoder

    hardware, link, plan = Hardware(CARD), Echo(), vae_config.describe(vae)
    hardware.separate, in_ram = True, in_shared_memory(dict(vae_config.states(vae.first_stage_model)))
    decoder = Decoder(plan, in_ram.weights.contents.open(), link, hardware)
    split = VaeSplit(workers=(0, 1), cuts=(0, units // 2, units), dtype=torch.float32)
    decoder._steps(split)
    request = Decode(split=split, latents=samples, last=True, raw=False, random_state=torch.get_rng_state())
    with torch.inference_mode(), Counting() as counting:
        frames = decoder.decode(request)
    return counting.counts, link.sent, frames


@pytest.mark.parametrize("kind", KINDS)
def test_a_piece_is_uploaded_once_and_nothing_waits_for_the_card(kind):
    counts, _, frames = first_of_two(tiny(kind), latents(kind, 2, 16, 16)["samples"], 3 if kind == "minimax" else 16)
    assert (counts["uploads"], counts["waits"]) == (1, 0)
    assert frames is None if kind == "minimax" else frames.is_meta and frames.is_contiguous()


def test_a_band_sends_one_row_for_each_convolution_of_the_stock_decode():
    vae, samples, rows = tiny("wan21"), latents("wan21", 3, 4, 2)["samples"], []

    def counted(convolve):
        def run(x, weight, *more):
            rows.extend([x[..., 0, :].nbytes] * (weight.shape[-2] > 1))
            return convolve(x, weight, *more)

        return run

    with pytest.MonkeyPatch.context() as patch:
        for name in ("conv2d", "conv3d"):
            patch.setattr(torch.nn.functional, name, counted(getattr(torch.nn.functional, name)))
        vae.decode(samples)
    _, sent, _ = first_of_two(vae, samples, 4)
    assert sent["edge"] == rows
    assert sum(sent["all"]) == 2 * 3 * 16 * 2 * 2 * 4  # keys and values of 16 channels, for its two rows of 3 latents
