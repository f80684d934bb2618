"""A pack that makes patches from parts: where a value lies, what is mixed, how it is attached and what it remembers.

Each part is given an ExitStack, which undoes what the part does outside the MODEL.
"""

import collections
import random
import types
from unittest import mock

import comfy.ldm.wan.model
import comfy.samplers
import numpy as np
import torch
import tuned_kernel

NODE_CLASS_MAPPINGS = {}
GAIN = 1.0
STATE = {}


class Settings:
    gain = 1.0
    calls = 0


def _in_global(undo, model, gain):
    undo.enter_context(mock.patch.dict(globals(), GAIN=gain))
    return lambda: GAIN


def _in_class(undo, model, gain):
    undo.enter_context(mock.patch.object(Settings, "gain", gain))
    return lambda: Settings.gain


def _in_library(undo, model, gain):
    undo.enter_context(mock.patch.object(tuned_kernel, "GAIN", gain))
    return tuned_kernel.gain


def _in_computed_global(undo, model, gain):
    undo.callback(setattr, tuned_kernel, "POWER", tuned_kernel.POWER)
    tuned_kernel.POWER = round(gain) - 1
    return tuned_kernel.gain


def _in_function(undo, model, gain):
    def read():
        return read.gain

    read.gain = gain
    return read


def _in_array(undo, model, gain):
    (values := np.ones(3000))[1500] = gain
    return lambda: float(values[1500])


def _in_deque(undo, model, gain):
    (values := torch.ones(3000))[1500] = gain
    held = collections.deque([values])
    return lambda: float(held[0][1500])


def _in_random(undo, model, gain):
    chance = random.Random(gain)
    return lambda: 1.5 + chance.getstate()[1][1] / 2**32


def _in_generator(undo, model, gain):
    generator = torch.Generator().manual_seed(int(10 * gain))
    return lambda: generator.initial_seed() / 10


def _in_order(undo, model, gain):
    gains = dict.fromkeys([gain, *sorted({2.0, 3.0} - {gain})])
    return lambda: next(iter(gains))


def _on_module(undo, model, gain):
    linear = model.get_model_object("diffusion_model.head.head")
    undo.enter_context(mock.patch.object(linear, "node_gains", [gain], create=True))
    return lambda: getattr(linear, "node_gains", [1.0])[0]


def _in_attachments(undo, model, gain):
    model.set_attachments("gain", gain)
    return lambda: model.get_attachment("gain")


PLACES = {
    "closure": lambda undo, model, gain: lambda: gain,
    "global": _in_global,
    "class": _in_class,
    "library": _in_library,
    "computed global": _in_computed_global,
    "function": _in_function,
    "array": _in_array,
    "deque": _in_deque,
    "random": _in_random,
    "generator": _in_generator,
    "order": _in_order,
    "module": _on_module,
    "attachments": _in_attachments,
}


def _above_a_size(x):
    if x.shape[1] > 100:
        return x.roll(1, 1)
    return 0


MIXES = {
    "nothing": lambda x: 0,
    "tokens": lambda x: x.roll(1, 1),
    "tokens faintly": lambda x: 0.03 * x.flip(1),
    "tokens above a size": _above_a_size,
    "places": lambda x: torch.arange(x.shape[1], device=x.device)[:, None].to(x.dtype) / 100,
    "branches": lambda x: x.flip(0) * (len(x) > 1),
    "branches faintly": lambda x: 0.03 * (x.flip(0) - x),
}


def _counts_in_closure(undo):
    calls = []
    return lambda x: calls.append(1) or len(calls) / 10


def _counts_in_global(undo):
    undo.enter_context(mock.patch.dict(globals(), STATE={}))

    def count(x):
        STATE["calls"] = STATE.get("calls", 0) + 1
        return STATE["calls"] / 10

    return count


def _counts_in_class(undo):
    undo.enter_context(mock.patch.object(Settings, "calls", 0))

    def count(x):
        Settings.calls += 1
        return Settings.calls / 10

    return count


def _counts_in_library(undo):
    undo.enter_context(mock.patch.object(tuned_kernel, "CALLS", 0))
    return lambda x: tuned_kernel.counted() / 10


def _remembers_in_library(undo):
    undo.enter_context(mock.patch.object(tuned_kernel, "_earlier", None))
    return tuned_kernel.remembered


def _counts_in_tensor(undo):
    counts = torch.zeros(100_000)
    return lambda x: float(counts[70_000].add_(0.1))


def _swaps_in_tensor(undo):
    pair = torch.tensor([0.3, 0])
    return lambda x: float(pair.copy_(pair.flip(0))[0])


STATES = {
    "none": lambda undo: lambda x: 0,
    "closure": _counts_in_closure,
    "global": _counts_in_global,
    "class": _counts_in_class,
    "library": _counts_in_library,
    "library's cache": _remembers_in_library,
    "large tensor": _counts_in_tensor,
    "order in a tensor": _swaps_in_tensor,
}


def _network(model):
    return model.get_model_object("diffusion_model")


def _as_object_patch(undo, model, change):
    ffn = _network(model).blocks[-2].ffn
    forward = types.MethodType(lambda module, x: change(type(module).forward(module, x)), ffn)
    model.add_object_patch(f"diffusion_model.blocks.{len(_network(model).blocks) - 2}.ffn.forward", forward)


def _as_layer(undo, model, change):
    model.set_model_patch_replace(
        lambda args, extra: {"img": change(extra["original_block"](args)["img"])}, "dit", "double_block", 1
    )


def _as_hook(undo, model, change):
    undo.enter_context(_network(model).blocks[0].ffn.register_forward_hook(lambda *call: change(call[2])))


def _on_instance(undo, model, change):
    ffn = _network(model).blocks[1].ffn
    undo.enter_context(mock.patch.object(ffn, "forward", lambda x: change(type(ffn).forward(ffn, x))))


def _on_class(undo, model, change):
    kind = comfy.ldm.wan.model.WanAttentionBlock
    original = kind.forward
    undo.enter_context(mock.patch.object(kind, "forward", lambda *args, **kwargs: change(original(*args, **kwargs))))


def _as_subclass(undo, model, change):
    ffn = _network(model).blocks[0].ffn

    class Changed(type(ffn)):
        def forward(self, x):
            return change(super().forward(x))

    undo.callback(setattr, ffn, "__class__", type(ffn))
    ffn.__class__ = Changed


def _on_head(undo, model, change):
    undo.enter_context(_network(model).head.register_forward_hook(lambda *call: change(call[2])))


def _as_forward(undo, model, change):
    network = _network(model)

    def forward_orig(*args, **kwargs):
        out = type(network).forward_orig(network, *args, **kwargs)
        return change(out.flatten(2).mT).mT.view_as(out)

    undo.enter_context(mock.patch.object(network, "forward_orig", forward_orig))


def _as_wrapper(undo, model, change):
    def wrapper(apply, args):
        out = apply(args["input"], args["timestep"], **args["c"])
        return change(out.flatten(2).mT).mT.view_as(out)

    model.set_model_unet_function_wrapper(wrapper)


def _as_guidance(undo, model, change):
    model.set_model_sampler_post_cfg_function(
        lambda args: change((out := args["denoised"]).flatten(2).mT).mT.view_as(out)
    )


ATTACHMENTS = {
    "object patch": _as_object_patch,
    "layer": _as_layer,
    "hook": _as_hook,
    "instance": _on_instance,
    "class": _on_class,
    "subclass": _as_subclass,
    "head": _on_head,
    "forward_orig": _as_forward,
    "wrapper": _as_wrapper,
    "guidance": _as_guidance,
}


def patched(undo, model, place="closure", mixes="nothing", attached="object patch", state="none", gain=2.0):
    model = model.clone()
    read, mix, remember = PLACES[place](undo, model, gain), MIXES[mixes], STATES[state](undo)
    ATTACHMENTS[attached](undo, model, lambda x: x * (read() / 1.5 + remember(x)) + mix(x))
    return model


def _predict(args):
    """Guidance's own call of the model, with one layer skipped."""
    options = comfy.model_patcher.set_model_options_patch_replace(
        {"transformer_options": args["model_options"]["transformer_options"]},
        lambda given, _: given,
        "dit",
        "double_block",
        0,
    )
    return comfy.samplers.sampling_function(
        args["model"], args["input"], args["sigma"], None, args["cond"], 1.0, options
    )


def guidance_through_a_helper(args):
    if args["input"].shape[-1] < 4:
        raise RuntimeError("The picture is too small.")
    return 2 * args["denoised"] - _predict(args) if args["sigma"][0] < 0.99 else args["denoised"]


def neighbours(stock, q, k, v, *args, **kwargs):
    """Sparse attention in the later steps, under a name that does not say so."""
    dim = 2 if kwargs.get("skip_reshape") else 1
    if q.shape == k.shape and q.shape[dim] > 100 and kwargs["transformer_options"]["sigmas"][0] < 0.99:
        k, v = (x.narrow(dim, 0, 50) for x in (k, v))
    return stock(q, k, v, *args, **kwargs)
