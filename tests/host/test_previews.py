"""Previews of blocks in flight, against ComfyUI's own previewers."""

import base64
import io

import numpy as np
import pytest
import torch
from PIL import Image

from testkit import random_models
from tests.host.kit import empty, error, job, model_path, ours, stock


@pytest.fixture
def shown(monkeypatch):
    from sparsp_core.ui.progress import StreamProgress

    found = []
    monkeypatch.setattr(
        StreamProgress, "preview", lambda _, block, url: found.append(base64.b64decode(url.partition(",")[2]))
    )
    return found


def set_method(monkeypatch, name):
    from comfy.cli_args import LatentPreviewMethod, args

    monkeypatch.setattr(args, "preview_method", LatentPreviewMethod(name))


def assert_stock_shows_it(jpeg, model, samples):
    import latent_preview

    previewer, data = latent_preview.get_previewer(model.load_device, model.model.latent_format), io.BytesIO()
    previewer.decode_latent_to_preview(model.model.process_latent_in(samples)).save(data, "JPEG")
    got, expected = (np.asarray(Image.open(file), float) for file in (io.BytesIO(jpeg), data))
    assert got.shape == expected.shape
    assert np.abs(got - expected).mean() < expected.std((0, 1)).mean() / 10


def test_previews_come_even_when_comfyui_has_them_off(small, shown, monkeypatch):
    set_method(monkeypatch, "none")
    got = ours(job(small, empty(1, 16, 16)))
    set_method(monkeypatch, "latent2rgb")
    assert_stock_shows_it(shown[-1], small, got.samples)


@pytest.mark.newer
@torch.inference_mode()
def test_the_tiny_decoder_is_used_when_comfyui_is_set_to(small, shown, monkeypatch):
    from comfy.taesd.taehv import TAEHV

    torch.manual_seed(0)
    weights = {
        name: torch.randn_like(w) / w[0].numel() ** 0.5 * (w.ndim > 1) for name, w in TAEHV(16).state_dict().items()
    }
    random_models.save(weights, model_path("vae_approx", "lighttaew2_1"))
    set_method(monkeypatch, "taesd")
    got = ours(job(small, empty(1, 4, 6)))
    assert Image.open(io.BytesIO(shown[-1])).size == (48, 32)
    assert_stock_shows_it(shown[-1], small, got.samples)


def test_a_tiny_decoder_that_fails_does_not_end_the_run(small, shown, monkeypatch):
    import latent_preview

    class NoRoom:
        def decode_latent_to_preview(self, _):
            raise torch.OutOfMemoryError

    inputs = job(small, empty(1, 16, 16))
    with monkeypatch.context() as crowded:
        crowded.setattr(latent_preview, "get_previewer", lambda *_: NoRoom())
        got = ours(inputs)
    assert error(got.samples, stock(inputs)) < 1e-4
    set_method(monkeypatch, "latent2rgb")
    assert_stock_shows_it(shown[-1], small, got.samples)
