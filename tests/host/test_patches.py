"""Patches are honoured or refused by name, and impossible inputs are refused before a worker is asked for."""

import errno
import functools
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from sparsp_core import limits
from sparsp_core.errors import InputError
from tests.host.kit import (
    blocks,
    context_windows,
    devices,
    empty,
    error,
    job,
    load_wan,
    node,
    ours,
    pool,
    pooled,
    randn,
    stock,
    text,
)

HONOURED = {
    "ModelSamplingSD3": {"shift": 2.0},
    "RescaleCFG": {},
    "CFGZeroStar": {},
    "CFGNorm": {},
    "APG": {"momentum": 0.5},
    "ScaleROPE": {"scale_t": 2.0, "shift_x": 3.0},
}


@pytest.mark.parametrize("patch", HONOURED)
def test_a_patch_is_honoured(small, patch):
    inputs = job(node(patch, model=small, **HONOURED[patch]), empty(3), denoise=0.9)
    got, also = ours(inputs).samples, pooled(inputs, pool=pool(1, 2))
    assert max(error(got, stock(inputs)), error(also, stock(inputs))) < 1e-4
    assert error(got, stock(inputs, model=small)) > 1e-3


def test_strengths_ranges_areas_and_masks_of_conditioning_are_honoured(small):
    prompts = [
        *text(1, strength=0.5),
        *text(4, tokens=5, start_percent=0.3),
        *text(5, area=(2, 4, 6, 1, 2, 2)),
        *text(6, mask=randn(1, 3, 6, 10).sigmoid(), end_percent=0.5),
    ]
    inputs = job(small, empty(3), positive=prompts)
    assert error(ours(inputs, pool=pool(1, 2)).samples, stock(inputs)) < 1e-4


def test_a_prompt_that_ends_midway_leaves_the_feature_cache_in_order(small):
    inputs = job(small, empty(10), negative=text(2, end_percent=0.4), positive=text(1) + text(4, start_percent=0.3))
    settings = blocks("paper", 3, 2, lookahead_latents=2)
    assert error(*(ours(inputs, blocks=settings, pool=pool(*layout)).samples for layout in ((2, 1), (1, 2)))) < 1e-4


def test_a_model_wrapper_works_through_the_model_node_and_the_sampler(small):
    def halve(apply, args):
        return apply(args["input"], args["timestep"], **args["c"]) / 2

    wrapped = small.clone()
    wrapped.set_model_unet_function_wrapper(halve)
    inputs = job(wrapped, empty(3))
    assert error(pooled(inputs, pool=pool(2)), stock(inputs)) < 1e-4
    assert error(ours(inputs).samples, stock(inputs)) < 1e-4


@pytest.fixture
def no_pool(monkeypatch):
    from sparsp_core.engine import pools

    monkeypatch.setattr(pools, "borrow", lambda *_: pytest.fail("a pool was asked for"))


def changed(model, method, *args):
    clone = model.clone()
    getattr(clone, method)(*args)
    return clone


def less_noise(executor, noise, *args, **kwargs):
    return executor(noise / 2, *args, **kwargs)


def brighter(executor, *args, **kwargs):
    return executor(*args, **kwargs).add_(1)


def twice(executor, *args, **kwargs):
    executor(*args, **kwargs)
    return executor(*args, **kwargs)


REFUSED = {
    "context windows": lambda model: context_windows(model, 2, 1),
    "inputs or result .less_noise": lambda model: changed(model, "add_wrapper", "outer_sample", less_noise),
    "inputs or result .brighter": lambda model: changed(model, "add_wrapper", "outer_sample", brighter),
    "inputs or result .twice": lambda model: changed(model, "add_wrapper", "outer_sample", twice),
    "around the sampler .brighter": lambda model: changed(model, "add_wrapper", "sampler_sample", brighter),
    "print changes weights": lambda model: changed(
        model, "add_weight_wrapper", "diffusion_model.head.head.weight", print
    ),
    "cannot be sent": lambda model: changed(model, "set_model_attn1_patch", functools.partial(print, threading.Lock())),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_the_sampler_cannot_apply_is_refused_by_name(small, no_pool, name):
    with pytest.raises(InputError, match=f"(?i){name}.*SparSP Model"):
        ours(job(REFUSED[name](small), empty(3)))


def smoothed(state, args):
    state["last"] = (args["denoised"] + state.get("last", 0)) / 2
    return state["last"]


def in_a_dict():
    state = {}
    return lambda args: smoothed(state, args)


class InAnObject:
    def __init__(self):
        self.buffer = SimpleNamespace()

    def __call__(self, args):
        return smoothed(vars(self.buffer), args)


REMEMBERING = {
    "variables": lambda model: node("APG", model=model, momentum=0.5),
    "dict": lambda model: changed(model, "set_model_sampler_post_cfg_function", in_a_dict()),
    "object": lambda model: changed(model, "set_model_sampler_post_cfg_function", InAnObject()),
    "method": lambda model: changed(model, "set_model_sampler_post_cfg_function", InAnObject().__call__),
    "partial": lambda model: changed(model, "set_model_sampler_post_cfg_function", functools.partial(smoothed, {})),
}
GLOBAL_STATE = {}


def in_a_global(args):
    return smoothed(GLOBAL_STATE, args)


@pytest.mark.parametrize("place", REMEMBERING)
def test_each_block_has_its_own_state_of_guidance(small, place):
    latents, sigmas = randn(1, 16, 4, 4, 4), torch.tensor([0.9, 0.7, 0.4, 0])
    shared = {"positive": text(1), "negative": text(2), "cfg": 3.0, "sigmas": sigmas, "sampler": node("KSamplerSelect")}
    apart = [
        node(
            "SamplerCustom", **shared, model=REMEMBERING[place](small), latent_image={"samples": half}, add_noise=False
        )
        for half in latents.split(2, 2)
    ]
    inputs = shared | {"model": REMEMBERING[place](small), "latent_image": {"samples": latents}}
    got = ours(inputs, "SparSPSamplerCustom", noise=node("DisableNoise"), blocks=blocks("blend", 2, 0, lead_in=False))
    assert error(got.samples, torch.cat([outputs[0]["samples"] for outputs in apart], 2)) < 1e-4


@pytest.mark.parametrize(("frames", "message"), [(1001, r"2\d of its 30 steps do nothing"), (1497, "NaN")])
def test_sigmas_that_collapsed_on_a_long_latent_are_named_with_their_cause(small, no_pool, frames, message):
    sigmas = node("LTXVScheduler", steps=30, latent=huge(1, 128, (frames + 7) // 8, 16, 24))
    inputs = {"model": small, "positive": text(1), "negative": text(2), "latent_image": empty(3), "sigmas": sigmas}
    with pytest.raises(InputError, match=f"^sigmas .*{message}.*LTXVScheduler"):
        ours(inputs, "SparSPSamplerCustom", noise=node("DisableNoise"), sampler=node("KSamplerSelect"))


def test_a_few_repeated_sigmas_run_with_a_warning(small, caplog):
    inputs = {"model": small, "positive": text(1), "negative": text(2), "latent_image": empty(1)}
    inputs |= {"sigmas": torch.tensor([1, 0.5, 0.5, 0]), "sampler": node("KSamplerSelect")}
    assert ours(inputs, "SparSPSamplerCustom", noise=node("RandomNoise")).report["complete"]
    assert "1 of 3 steps do nothing" in caplog.text


@pytest.mark.parametrize("channels", [4, 12])
def test_a_vae_with_other_than_three_colours_is_refused(small, no_pool, channels):
    vae = node("VAELoader", vae_name="sparsp_toy_vae.safetensors")
    head = vae.first_stage_model.decoder.head
    head[-1] = type(head[-1])(head[-1].in_channels, channels, 3, padding=1)
    with pytest.raises(InputError, match=f"vae decodes to {channels} channels"):
        ours(job(small, empty(3)), vae=vae)


@pytest.mark.parametrize("folder", ["output", "temp"])
def test_a_folder_that_cannot_be_written_is_found_before_sampling(small, vae, no_pool, comfy_base, monkeypatch, folder):
    def read_only(path, flags, *rest, real=os.open, **more):  # permissions would not stop an administrator
        if flags & os.O_CREAT and Path(path).is_relative_to(comfy_base / folder):
            raise OSError(errno.EROFS, "Read-only file system")
        return real(path, flags, *rest, **more)

    monkeypatch.setattr(os, "open", read_only)
    with pytest.raises(InputError, match=f"Read-only file system.*--{folder}-directory"):
        ours(job(small, empty(3)), vae=vae)


def test_the_steps_widget_allows_what_runs():
    import nodes

    assert nodes.NODE_CLASS_MAPPINGS["SparSPSampler"].INPUT_TYPES()["required"]["steps"][1]["max"] == limits.STEPS


def huge(*shape):
    return {"samples": torch.zeros(()).expand(shape)}


IMPOSSIBLE = {
    r"switch_step is 3.*3 steps": lambda small: {"low_noise_model": small, "switch_step": 3},
    r"low_noise_model.*num_layers 3 against 2": lambda _: {"low_noise_model": load_wan("deep", heads=1, layers=3)},
    r"positive has concat_latent_image.*same node": lambda _: {
        "positive": text(1, concat_latent_image=randn(1, 16, 9, 6, 10))
    },
    r"positive has area.*one block": lambda _: {
        "positive": text(1, area=(2, 4, 6, 1, 2, 2)),
        "latent_image": empty(30),
    },
    r"positive has control": lambda _: {"positive": text(1, control=object())},
    r"remembers earlier steps.*in_a_global": lambda small: {
        "model": changed(small, "set_model_sampler_post_cfg_function", in_a_global),
        "latent_image": empty(30),
    },
    r"^cfg is nan": lambda _: {"cfg": float("nan")},
    r"low_noise_cfg is inf": lambda small: {"low_noise_model": small, "low_noise_cfg": float("inf")},
    r"denoise is nan": lambda _: {"denoise": float("nan")},
    r"stages is 2.*number of devices \(3\)": lambda _: {"pool": node("SparSPPool", devices=devices(3), stages=2)},
    r"stages is 4.*only 2 layers": lambda _: {"pool": pool(4)},
    r"continue_from has 3 latents": lambda _: {"continue_from": empty(3)},
    r"continue_from has the shape": lambda _: {"continue_from": empty(1, 8, 8)},
    r"trim_latents is 3": lambda _: {"trim_latents": 3},
    r"has 4 channels.*takes 16": lambda _: {"latent_image": {"samples": randn(1, 4, 3, 6, 10)}},
    r"steps is 5,000": lambda _: {"steps": 5000},
    r"length in latents is 1,000,000": lambda _: {"latent_image": huge(1, 16, 10**6, 6, 10)},
    r"batch size is 4,096": lambda _: {"latent_image": huge(4096, 16, 3, 6, 10)},
    r"longer side": lambda _: {"latent_image": huge(1, 16, 3, 2048, 10)},
    r"tokens in a window": lambda _: {"latent_image": huge(1, 16, 9000, 60, 104), "blocks": blocks("blend", 9000, 0)},
}


@pytest.mark.parametrize("message", IMPOSSIBLE)
def test_an_impossible_input_is_named(small, no_pool, message):
    with pytest.raises(InputError, match=message):
        ours(job(small, empty(3)), **IMPOSSIBLE[message](small))


@pytest.mark.parametrize(
    "prefix", ["../x", "a/../../x", "/etc/x", "C:\\x", "..\\x", "\\\\host\\x", "a\0b", ".. /x", "x" * 300]
)
def test_a_prefix_cannot_leave_the_output_folder(small, no_pool, prefix):
    with pytest.raises(InputError, match="filename_prefix"):
        ours(job(small, empty(3)), filename_prefix=prefix)


def test_a_prefix_is_only_ever_text(small, vae, comfy_base):
    ours(job(small, empty(1)), vae=vae, filename_prefix=" a b\\$(touch é); `x` ")
    assert (comfy_base / "output" / "a b" / "$(touch é); `x`_00001_.mp4").is_file()


def test_a_host_that_lacks_a_seam_is_told_which(small, monkeypatch):
    import comfy.samplers

    from sparsp_core import comfy_compat

    monkeypatch.delattr(comfy.samplers, "process_conds")
    monkeypatch.setattr(comfy_compat, "incompatibility", comfy_compat.incompatibility.__wrapped__)
    with pytest.raises(RuntimeError, match=r"lacks comfy.samplers.process_conds.*0\.3\.75 and 0\.33"):
        node("SparSPModel", model=small)
