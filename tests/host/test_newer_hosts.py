"""The pack on a ComfyUI that it was not written for. newer_host/imitations.py makes the changes."""

import contextlib
from pathlib import Path

import pytest
import torch

from sparsp_core.errors import InputError, WorkerError
from sparsp_core.pool import startup
from testkit import random_models
from testkit.services import start_with
from tests.host import test_controlnets, test_decoding, with_sound
from tests.host.faults import before
from tests.host.kit import (
    as_if_stock,
    blocks,
    empty,
    error,
    job,
    load,
    load_wan,
    node,
    ours,
    pool,
    pooled,
    randn,
    stock,
    text,
)
from tests.host.newer_host import imitations
from tests.host.test_vae_decode import fresh, latents, miss, speeds, used  # noqa: F401
from tests.host.variants import shown

pytestmark = pytest.mark.usefixtures("journals")


@contextlib.contextmanager
def changed(*changes, host=True, workers=True):
    from sparsp_core.engine import pools

    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        for change in changes if host else ():
            change(patch, None)
        if workers:
            pools.close_idle()
            stack.callback(pools.close_idle)
            patch.syspath_prepend(Path(imitations.__file__).parent)
            patch.setenv(imitations.CHANGES, " ".join(change.__name__ for change in changes))
            patch.setattr(startup, "start", start_with("imitations:service"))
        as_if_stock(patch)
        yield


def raising(failure):
    def method(*_, **__):
        raise failure

    return method


def as_stock(inputs, cause):
    assert error(pooled(inputs, pool=pool(2)), stock(inputs)) < 1e-4
    assert shown()["phase"] == "done"
    assert "This ran on one card" in shown()["text"]
    assert cause in shown()["text"]


def streams_from_the_host(inputs, vae, encoded, cause, **more):
    got = ours(inputs, vae=vae, **more)
    assert got.report["layout"]["decoders"] == []
    assert any(cause in note for note in got.report["notes"])
    assert (torch.cat(encoded[0]) - 255 * node("VAEDecode", vae=vae, samples=got.latent)).abs().max() < 0.53


@pytest.mark.parametrize("when", ["during a run", "after a run", "in vain"])
def test_workers_give_way_to_comfyui_after_it_has_loaded_all_its_models_again(small, monkeypatch, when):
    """The nodes of Uni3C and of H3's ControlNet have it do that."""
    import comfy.model_management as memory

    from sparsp_core.engine import lease, pools

    def load_again(*_):
        with monkeypatch.context() as patch, contextlib.suppress(torch.OutOfMemoryError):
            if when == "in vain":
                patch.setattr(lease.Lease, "model_load", raising(torch.OutOfMemoryError()))
            memory.load_models_gpu(memory.loaded_models())

    memory.free_memory(1e30, torch.device("cpu"))  # loading another model again would make them give way at once
    with before("RunModelCall", 0 if when == "after a run" else 2, load_again):
        pooled(job(small, empty(2)), pool=pool(2))
    if when == "after a run":
        load_again()
    asked = []
    with before("Offload", 1, lambda *_: asked.append("Offload")):
        stock(job(small, empty(2)))
    assert asked == ["Offload"]
    memory.unload_all_models()
    assert pools.warm_pools() == []


@pytest.mark.parametrize(("built", "channels"), [(16, 32), (32, 16)])
def test_a_set_patch_that_resizes_a_weight_equals_stock(built, channels):
    model = load(f"set_from_{built}", random_models.wan(heads=1, layers=2, in_dim=built)).clone()
    sizes = {"patch_embedding.weight": (128, channels, 1, 2, 2), "blocks.1.ffn.0.weight": (8 * channels + 64, 128)}
    sizes |= {"blocks.1.ffn.0.bias": (8 * channels + 64,), "blocks.1.ffn.2.weight": (128, 8 * channels + 64)}
    model.add_patches({f"diffusion_model.{name}": ("set", (0.1 * randn(*size),)) for name, size in sizes.items()})
    control = {"concat_latent_image": randn(1, 16, 2, 6, 10)}
    inputs = job(model, empty(2), positive=text(1, **control), negative=text(2, **control))
    with changed(imitations.set_resizes, workers=False):
        got = ours(inputs).samples, pooled(inputs, pool=pool(2))
        assert "report" in shown()
        assert max(error(each, stock(inputs)) for each in got) < 1e-4


@pytest.mark.parametrize("method", ["layers", "attention_shape", "published", "grid", "host_options", "sendable"])
def test_a_model_whose_adapter_raises_runs_as_stock_and_is_refused_by_the_samplers(
    small, monkeypatch, unforeseen, method
):
    from sparsp_core.models.wan.network import Wan

    monkeypatch.setattr(Wan, method, raising(failure := AttributeError("it is gone")))
    as_stock(job(small.clone(), empty(2)), "(AttributeError: it is gone)")
    assert set(unforeseen) == {failure}
    with before("RunModelCall", 1, pytest.fail), pytest.raises(InputError, match=r"WAN21.*it is gone.*SparSP Model"):
        ours(job(small.clone(), empty(2)))


def test_a_network_whose_layers_have_another_name_runs_as_stock(unforeseen):
    model = load_wan("renamed", heads=1, layers=2)
    modules = model.model.diffusion_model._modules
    modules["layers"] = modules.pop("blocks")
    with changed(imitations.wan_layers, workers=False), before("Reset", 1, pytest.fail):
        as_stock(job(model, empty(2)), "has no attribute 'blocks'")


def test_a_new_call_of_the_network_outside_its_forward_meets_the_patched_weights():
    model = load_wan("embeds", heads=1, layers=2).clone()
    model.add_patches({"diffusion_model.text_embedding.2.bias": (3 * randn(128),)})
    with changed(imitations.wan_prompt):
        got = ours(job(model, empty(2))).samples
        as_stock(job(model, empty(2)), "runs by itself (embed)")
        assert error(got, stock(job(model, empty(2)))) < 1e-4


@pytest.mark.parametrize("kind", ["Cancel", "out of memory", "input"])
def test_what_has_its_own_handling_passes_through_an_adapter(small, monkeypatch, kind):
    from comfy.model_management import InterruptProcessingException

    from sparsp_core.models.wan.network import Wan
    from sparsp_core.models.wan.vae import WanVae

    kinds = {"Cancel": InterruptProcessingException, "out of memory": torch.OutOfMemoryError, "input": InputError}
    for adapter, method in (Wan, "sendable"), (WanVae, "memory_scale"):
        monkeypatch.setattr(adapter, method, raising(kinds[kind]("as it was")))
    with pytest.raises(kinds[kind], match=r"^as it was$"):
        pooled(job(small, empty(2)), pool=pool(2))
    with pytest.raises(kinds[kind], match=r"^as it was$"):
        miss(fresh("wan21"), latents("wan21", 2, 6), workers=2)


@pytest.mark.parametrize("method", ["owns", "carries", "memory_scale", "layers overlap"])
def test_a_vae_whose_adapter_raises_decodes_as_stock(small, monkeypatch, encoded, unforeseen, method):
    from sparsp_core.models.wan.vae import WanVae

    for name in method.split():
        monkeypatch.setattr(WanVae, name, raising(AttributeError("it is gone")))
    vae, cause = fresh("wan21"), "failed with SparSP's adapter (AttributeError: it is gone)"
    assert miss(vae, latents("wan21", 2, 6), workers=2) == 0
    assert cause in shown()["text"]
    streams_from_the_host(job(small, empty(5, 4, 2), steps=1), vae, encoded, cause, blocks=blocks("matched", 2, 1))


@pytest.mark.newer
def test_h3s_decoder_of_whole_clips_is_left_to_comfyui(encoded):
    vae = fresh("minimax", num_layers=2)
    vae.first_stage_model.noncausal = True
    with before("LoadDecoder", 1, pytest.fail):
        assert miss(vae, latents("minimax", 7, 2), workers=2) == 0
    assert "decodes a whole clip at once" in shown()["text"]
    inputs = with_sound.case("minimax", 37, steps=1)
    streams_from_the_host(inputs, vae, encoded, "a whole clip at once", blocks=blocks("auto", 10, 7))


@pytest.mark.newer
@pytest.mark.parametrize("method", ["take", "shape", "modules", "values"])
def test_a_side_network_whose_adapter_raises_runs_as_stock(monkeypatch, unforeseen, method):
    from sparsp_core.models.wan.uni3c import Uni3c

    monkeypatch.setattr(Uni3c, method, raising(AttributeError("it is gone")))
    assert error(pooled(test_controlnets.uni3c(), pool=pool(2)), test_controlnets.stocks("uni3c")) < 1e-4
    assert "Uni3C ControlNet failed with SparSP's adapter (AttributeError: it is gone)" in shown()["text"]
    with before("RunModelCall", 1, pytest.fail), pytest.raises(InputError, match=r"Uni3C.*it is gone.*SparSP Model"):
        ours(test_controlnets.uni3c())


def test_a_bad_input_gives_stocks_error_and_does_not_cost_the_next_run_its_pool(small, unforeseen):
    inputs = job(node("SparSPModel", model=small, pool=pool(2)), empty(2))
    with pytest.raises(RuntimeError, match=r"^mat1 and mat2 shapes"):
        stock(inputs, positive=text(1, 64), negative=text(2, 64))
    stock(inputs)
    assert "report" in shown()


def test_a_model_that_fails_on_a_worker_runs_as_stock_and_is_not_tried_again(small, unforeseen):
    with changed(imitations.wan_hook):
        inputs = job(node("SparSPModel", model=small, pool=pool(2)), empty(2))
        assert error(stock(inputs), stock(inputs, model=small)) < 1e-4
        assert "WAN21 failed with SparSP's adapter (KeyError: 'pe')" in shown()["text"]
        with before("LoadModel", 1, pytest.fail):
            stock(inputs)
        assert "KeyError: 'pe'" in shown()["text"]
        with pytest.raises(WorkerError, match=r"(?s)KeyError: 'pe'.*WAN21.*SparSP Model"):
            ours(job(small, empty(2)))


@pytest.mark.newer
def test_a_side_network_that_no_worker_can_build_runs_as_stock(unforeseen):
    with changed(imitations.uni3c_constructor, host=False):
        assert error(pooled(test_controlnets.uni3c(), pool=pool(2)), test_controlnets.stocks("uni3c")) < 1e-4
    assert "unexpected keyword argument" in shown()["text"]


def test_a_vae_that_fails_on_a_worker_after_its_trial_decodes_as_stock(small, encoded, unforeseen):
    vae, inputs = fresh("wan21"), job(small, empty(7, 4, 2), steps=1)
    with changed(imitations.wan_vae_late):
        assert miss(fresh("wan21"), latents("wan21", 7, 6), workers=2) == 0
        assert "failed on a worker (AttributeError" in shown()["text"]
        streams_from_the_host(inputs, vae, encoded, "no attribute 'new_cache'", blocks=blocks("matched", 2, 1))
        with before("LoadDecoder", 1, pytest.fail):
            assert miss(vae, latents("wan21", 7, 6), workers=2) == 0


def test_a_fused_convolution_does_not_go_around_the_bands_edges():
    with changed(imitations.fused_upsampling):
        assert miss(fresh("wan22"), latents("wan22", 2, 4, 3), workers=2) < 1e-4
        assert used() == 2


@pytest.fixture(scope="class")
def h3(comfy_base):
    """Its tiles are small, so that a small picture has several."""
    with changed(imitations.h3_blocks, imitations.h3_still, imitations.h3_batches):
        vae = fresh("minimax", num_layers=2)
        assert hasattr(vae.first_stage_model.decoder, "blocks")
        vars(vae.first_stage_model).update(tile_size=48, tile_overlap_min=16)
        yield vae


@pytest.mark.newer
class TestH3sVae:
    @pytest.mark.parametrize("length", [1, 12])
    def test_the_workers_give_the_frames_of_vae_decode(self, h3, length):
        assert miss(h3, latents("minimax", length, 4, 7), workers=2) < 1e-4
        assert used() == 2

    def test_it_streams_them(self, h3, encoded):
        with test_decoding.on_workers():
            got = ours(with_sound.case("minimax", 22, steps=1), vae=h3, blocks=blocks("auto", 10, 7))
        assert len(got.report["layout"]["decoders"]) == 2
        assert (torch.cat(encoded[0]) - 255 * node("VAEDecode", vae=h3, samples=got.latent)).abs().max() < 0.53
