"""SparSP VAE Decode against stock VAE Decode. One pool of three serves, with its workers' speeds set by the tests."""

import copy
import functools
from types import SimpleNamespace

import psutil
import pytest
import torch

from sparsp_core.errors import InputError
from sparsp_core.planner import layout
from testkit import random_vaes
from tests.host import dynamic_vram
from tests.host.faults import before, cancel
from tests.host.kit import error, node, pool, randn

WIDTHS = {"wan21": 4, "wan22": 8, "ltx": 8, "hunyuan": 32, "hunyuan15": 4, "minimax": 64}
SMALLER = {"hunyuan": {"ch_mult": (1, 1, 1, 2), "num_res_blocks": 1}, "minimax": {"num_layers": 3}}
KINDS = [pytest.param(kind, marks=[pytest.mark.newer] * (kind == "minimax")) for kind in WIDTHS]


def fresh(kind, **more):
    return random_vaes.make(kind, WIDTHS[kind], **SMALLER.get(kind, {}) | more)


tiny = functools.cache(fresh)


@pytest.fixture(autouse=True)
def speeds(monkeypatch):
    found = [1, 1, 1]
    monkeypatch.setattr(layout, "relative", lambda *_: found)
    return found


def latents(kind, length, rows, columns=2, batch=1):
    return {"samples": randn(batch, random_vaes.CHANNELS[kind], length, rows, columns)}


def state():
    from sparsp_core.ui import progress

    return progress.runs[""].state


def decoded(vae, samples, workers=3):
    torch.manual_seed(5)
    return node("SparSPVAEDecode", samples=samples, vae=vae, pool=workers and pool(ranks=workers))


def miss(vae, samples, workers=3):
    """The largest difference from stock in any pixel."""
    got = decoded(vae, samples, workers)
    torch.manual_seed(5)
    expected = node("VAEDecode", samples=samples, vae=vae)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert expected.std() > 0.05
    return float((got - expected).abs().max())


def used():
    assert state()["text"].startswith("Done"), state()["text"]
    return len(state()["decoders"])


@pytest.mark.parametrize(
    ("rates", "length", "rows", "batch"),
    [((1, 1, 1), 1, 6, 1), ((1, 1, 1), 8, 7, 1), ((1, 0.01, 0.5), 2, 7, 2), ((0.01, 1, 0.01), 5, 4, 1)],
    ids=["an image on three", "odd rows on three", "a batch on an unequal two", "one"],
)
@pytest.mark.parametrize("kind", KINDS)
def test_the_workers_give_the_frames_of_vae_decode(kind, speeds, rates, length, rows, batch):
    speeds[:] = rates
    assert miss(tiny(kind), latents(kind, length, rows, 3 if length == 1 else 2, batch)) < 1e-4
    assert used() == sum(rate > 0.1 for rate in rates)


@pytest.mark.newer
def test_h3s_tiles_and_chunks_pass_through_the_workers_with_their_sound_left_aside():
    from comfy.nested_tensor import NestedTensor

    samples = NestedTensor((latents("minimax", 18, 2, 19)["samples"], randn(1, 32, 2, 12)))
    assert miss(tiny("minimax"), {"samples": samples}) < 1e-4
    assert used() == 3


@pytest.mark.newer
def test_h3s_int8_decoder_is_divided():
    import comfy.sd

    weights = tiny("minimax").first_stage_model.state_dict()
    for name in [key for key, value in weights.items() if "transformer_blocks" in key and value.ndim == 2]:
        scale = weights[f"{name}_scale"] = weights[name].abs().max() / 127
        weights[name] = (weights[name] / scale).round().to(torch.int8)
        weights[name.replace("weight", "comfy_quant")] = torch.tensor(list(b'{"format": "int8_tensorwise"}')).byte()
    with random_vaes.minimax_sizes(WIDTHS["minimax"], **SMALLER["minimax"]):
        vae = comfy.sd.VAE(weights, dtype=torch.float32)
    assert miss(vae, latents("minimax", 7, 2)) < 1e-4
    assert used() == 3


def test_ltx_pads_by_reflection_and_draws_noise_that_does_not_depend_on_the_bands(speeds):
    """Where a video is decoded whole, that noise is even stock's."""
    vae, samples = tiny("ltx", noise=True, spatial_padding_mode="reflect"), latents("ltx", 3, 6)
    if not hasattr(vae.first_stage_model.decoder, "run_up"):
        assert miss(vae, samples) < 1e-4
    three = decoded(vae, samples)
    speeds[1:] = 0.01, 0.01
    assert ((three - decoded(vae, samples)).abs().max() < 1e-4, used()) == (True, 1)


def test_bf16_is_as_near_to_fp32_as_stocks_is(monkeypatch):
    from sparsp_core.engine import pools

    vae, samples = fresh("wan21"), latents("wan21", 3, 6)
    exact = decoded(vae, samples)
    vae.vae_dtype = torch.bfloat16
    vae.first_stage_model.to(torch.bfloat16)
    for measured in pools.warm_pools()[0].started.speeds.by_worker:
        monkeypatch.setitem(measured, "bf16", True)
    got = decoded(vae, samples)
    assert (used(), got.dtype) == (3, torch.float32)
    assert 1e-4 < error(got, exact) < 1.5 * error(node("VAEDecode", samples=samples, vae=vae), exact)


def test_without_a_pool_it_takes_the_running_workers_and_hands_over_a_vae_once():
    vae, samples = tiny("wan21"), latents("wan21", 2, 6)
    decoded(vae, samples)
    with before("LoadDecoder", 1, pytest.fail), before("ValidateDecoder", 1, pytest.fail):
        assert miss(vae, samples, workers=None) < 1e-4
    assert used() == 3


def test_a_picture_of_few_rows_takes_fewer_workers():
    assert miss(tiny("wan21"), latents("wan21", 2, 5)) < 1e-4
    assert used() == 2


def hooked():
    vae = fresh("wan21")
    vae.first_stage_model.decoder.register_forward_pre_hook(lambda _, given: (given[0].flip(3),))
    return vae


def wrapped():
    vae = copy.copy(tiny("wan21"))
    vae.decode = lambda samples: 1 - tiny("wan21").decode(samples)
    return vae


def wider():
    """Its last convolution sees two rows beyond a band, which only the trial can find."""
    vae = fresh("wan21")
    last = vae.first_stage_model.decoder.head[-1]
    last.dilation, last.padding = (1, 2, 1), (last.padding[0], 2, 1)
    return vae


def looks_far():
    """A norm over the whole picture that is not a group norm: nothing fails, and the bands are wrong."""
    vae = fresh("wan21")
    vae.first_stage_model.decoder.head[1] = torch.nn.Softmax(3)
    vae.first_stage_model.decoder.head[-1].weight.data *= 30
    return vae


@pytest.mark.parametrize(
    ("make", "rows", "workers", "note"),
    [
        (lambda: tiny("wan21"), 3, 3, "cannot divide so small a picture"),
        (lambda: tiny("wan21"), 6, 1, "has only one device"),
        (lambda: SimpleNamespace(decode=tiny("wan21").decode), 6, 3, "is not of a kind"),
        (hooked, 6, 3, "was changed by another node (at decoder)"),
        (wrapped, 6, 3, "decodes with another node's code"),
        (wider, 6, 3, "failed on a worker (RuntimeError"),
        (looks_far, 6, 3, "gives another picture"),
    ],
)
def test_what_cannot_be_divided_runs_as_in_vae_decode_with_a_note(make, rows, workers, note):
    with before("Decode", 1, pytest.fail):
        assert miss(make(), latents("wan21", 2, rows), workers) == 0
    assert state()["phase"] == "done"
    assert note in state()["text"]


def test_a_trial_that_fails_on_one_worker_does_not_leave_the_other_waiting():
    def give_the_second_no_rows(_, request):
        vars(request.split)["cuts"] = (0, 4, 4)

    with before("ValidateDecoder", 1, give_the_second_no_rows):
        assert miss(fresh("wan21"), latents("wan21", 2, 6)) == 0
    assert "failed on a worker" in state()["text"]
    assert miss(tiny("wan21"), latents("wan21", 2, 6)) < 1e-4
    assert used() == 3


def test_another_models_latents_are_refused():
    with pytest.raises(InputError, match="samples has 48 channels, but vae decodes 16"):
        decoded(tiny("wan21"), latents("wan22", 2, 6))


@pytest.mark.newer
def test_a_vae_that_dynamic_vram_has_loaded_is_divided(monkeypatch):
    dynamic_vram.switch_on(monkeypatch)
    vae, samples = fresh("wan21"), latents("wan21", 3, 6)
    assert vae.patcher.is_dynamic()
    node("VAEDecode", samples=samples, vae=vae)
    assert miss(vae, samples) < 1e-4
    assert used() == 3


def test_a_cancel_keeps_the_workers_and_leaves_nothing_of_the_video_in_them():
    import comfy.model_management

    from sparsp_core.engine import pools

    vae, samples = tiny("wan21"), latents("wan21", 17, 6)
    with before("Decode", 4, cancel), pytest.raises(comfy.model_management.InterruptProcessingException):
        decoded(vae, samples)
    assert state()["phase"] == "cancelled"
    (handle,) = pools.warm_pools()
    assert miss(vae, samples) < 1e-4
    assert (used(), pools.warm_pools()) == (3, [handle])


def test_after_a_death_it_begins_again_on_new_workers():
    """On two, which later tests want."""
    with before("Decode", 2, lambda workers, _: psutil.Process(workers.processes[1].pid).kill()):
        assert miss(tiny("wan21"), latents("wan21", 9, 6), workers=2) < 1e-4
    assert used() == 2


@pytest.fixture
def timed_decodes(monkeypatch, tmp_path):
    """The splits that workers are asked to time. Each takes the `seconds` for its number of workers."""
    from sparsp_core import disk_cache
    from sparsp_core.pool.model_requests import TimeDecoder
    from sparsp_core.pool.pool import Pool

    found, call = SimpleNamespace(asked=[], seconds={}), Pool.call

    def timed(self, workers, request):
        replies = call(self, workers, request)
        if isinstance(request, TimeDecoder):
            assert min(replies) > 0
            found.asked.append((len(replies), request.shape[3:]))
            return [found.seconds[len(replies)]]
        return replies

    monkeypatch.setattr(Pool, "call", timed)
    monkeypatch.setattr(disk_cache, "_path", lambda key: tmp_path / f"{hash(key)}.json")
    return found


def test_it_divides_only_the_sizes_that_gain_and_times_each_once(timed_decodes):
    timed_decodes.seconds = {3: 1.0, 1: 0.9}
    assert miss(tiny("wan21"), latents("wan21", 2, 6)) == 0
    assert "no faster on several devices" in state()["text"]
    with before("Reset", 1, lambda *_: pytest.fail("it woke the workers")):
        assert miss(tiny("wan21"), latents("wan21", 5, 6)) == 0
    timed_decodes.seconds = {3: 1.0, 1: 2.0}
    for length in 2, 3:
        assert miss(tiny("wan21"), latents("wan21", length, 8)) < 1e-4
        assert used() == 3
    assert timed_decodes.asked == [(3, (6, 2)), (1, (6, 2)), (3, (8, 2)), (1, (8, 2))]
