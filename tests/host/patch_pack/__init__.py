"""A pack with a patch of each kind. It is loaded as ComfyUI loads packs, so no worker can import it."""

import dataclasses
import threading
import types
from unittest import mock

import comfy.ldm.modules.attention
import comfy.ldm.wan.model
import comfy.patcher_extension
import torch
from comfy.ldm.flux.math import apply_rope1

from . import block_sparse

NODE_CLASS_MAPPINGS = {}


def patch_node(change):
    class Node:
        RETURN_TYPES, FUNCTION, apply = ("MODEL",), "run", staticmethod(change)
        INPUT_TYPES = classmethod(lambda _: {"required": {"model": ("MODEL",)}})

        def run(self, model, **values):
            self.apply(clone := model.clone(), **values)
            return (clone,)

    NODE_CLASS_MAPPINGS[f"Test {change.__name__}"] = Node
    return change


def around(model, part, function):
    """`function(module, its own forward, x, ...)` takes the place of this part's forward in every layer."""
    for index, block in enumerate(model.get_model_object("diffusion_model").blocks):
        module = getattr(block, part)
        model.add_object_patch(f"diffusion_model.blocks.{index}.{part}.forward", types.MethodType(function, module))


def own(module, *args, **kwargs):
    return type(module).forward(module, *args, **kwargs)


def override(model, function):
    model.model_options["transformer_options"]["optimized_attention_override"] = function


@patch_node
def kernel(model, gain=3.0):
    inner = torch.compiler.disable(lambda q: q * gain)
    override(model, lambda stock, q, *args, **kwargs: stock(inner(q), *args, **kwargs))


@patch_node
def sparse_kernel(model):
    """Like Block Sparse Attention: only self-attention above a size and below a sigma, by the tokens' order."""

    def attend(stock, q, k, v, *args, **kwargs):
        dim = 2 if kwargs.get("skip_reshape") else 1
        if q.shape == k.shape and q.shape[dim] > 40 and kwargs["transformer_options"]["sigmas"][0] < 0.99:
            k, v = (x.narrow(dim, 3, 20) for x in (k, v))
            kwargs["mask"] = None
        return stock(q, k, v, *args, **kwargs)

    override(model, attend)


@patch_node
def no_attention(model):
    override(model, lambda stock, q, *args, **kwargs: q)


@patch_node
def one_head(model):
    override(model, lambda stock, q, k, v, **kw: stock(q, k, torch.cat([-v[..., :128], v[..., 128:]], -1), **kw))


class Guide:
    def __init__(self, context):
        self.context = context

    def method(self):
        def forward(module, x, context, **kwargs):
            module.other = self.context
            return 2 * own(module, x, context, **kwargs) - own(
                module, x, module.other.to(x).expand(len(x), -1, -1), **kwargs
            )

        return forward


@patch_node
def guide(model):
    width = model.get_model_object("diffusion_model").dim
    around(model, "cross_attn", Guide(torch.randn(1, 5, width, generator=torch.Generator().manual_seed(0))).method())


@patch_node
def across_branches(model):
    around(model, "ffn", lambda module, x: own(module, x) + own(module, x).flip(0) * (len(x) > 1))


@patch_node
def attends_across_branches(model):
    """Like stock NAG: it changes nothing while the branches' tokens are equal, as they are before the first layer."""
    around(model, "self_attn", lambda module, *a, **kw: 4 * (out := own(module, *a, **kw)) - 3 * out.flip(0))


@patch_node
def across_tokens(model, least=0):
    around(model, "ffn", lambda module, x: own(module, x) + (x.shape[1] > least) * x.roll(1, 1))


@patch_node
def late_across_tokens(model):
    def layer(args, extra):
        out = extra["original_block"](args)["img"]
        return {"img": out.roll(1, 1) if args["transformer_options"]["sigmas"][0] < 0.99 else out}

    model.set_model_patch_replace(layer, "dit", "double_block", 1)


def _attend(module, x, freqs, attention):
    q, k, v = (y.unflatten(2, (module.num_heads, -1)) for y in (module.q(x), module.k(x), module.v(x)))
    q, k = (apply_rope1(n(y.flatten(2)).view_as(y), freqs) for n, y in ((module.norm_q, q), (module.norm_k, k)))
    return module.o(attention(*(y.transpose(1, 2) for y in (q, k, v))).transpose(1, 2).flatten(2))


@patch_node
def own_attention(model):
    def forward(module, x, freqs, transformer_options):
        return _attend(module, x, freqs, lambda q, k, v: torch.nn.functional.scaled_dot_product_attention(3 * q, k, v))

    around(model, "self_attn", forward)


@patch_node
def efficient_sage(model):
    from sageattention import sageattn

    def test_sageattn_forward(module, x, freqs, transformer_options):
        return _attend(module, x, freqs, sageattn)

    around(model, "self_attn", test_sageattn_forward)


@patch_node
def late_state(model):
    state = {"calls": 0}

    def layer(args, extra):
        state["calls"] += int(args["transformer_options"]["sigmas"][0] < 0.99)
        return {"img": extra["original_block"](args)["img"] + state["calls"] * args["img"]}

    model.set_model_patch_replace(layer, "dit", "double_block", 0)


@patch_node
def state_on_modules(model):
    def forward(module, x):
        module.earlier, earlier = x, getattr(module, "earlier", x)
        return own(module, x) + earlier

    around(model, "ffn", forward)


@patch_node
def steered_by_a_wrapper(model):
    state = {"gain": 1.0}

    def wrapper(executor, *args, **kwargs):
        state["gain"] = 1 + float(args[1][0]) / 500
        return executor(*args, **kwargs)

    model.add_wrapper("diffusion_model", wrapper)
    around(model, "ffn", lambda module, x: own(module, x) * state["gain"])


@patch_node
def counts_its_calls(model, gain=0.5):
    """A wrapper and the layers share its state."""
    state = {"calls": 0}

    def wrapper(apply, args):
        state["calls"] += 1
        return apply(args["input"], args["timestep"], **args["c"])

    model.set_model_unet_function_wrapper(wrapper)
    around(model, "ffn", lambda module, x: own(module, x) * gain * state["calls"])


@patch_node
def installs_at_each_step(model):
    """Like Block Sparse Attention, it keeps its override on top of any other."""
    installed = set()

    def install(options):
        if (earlier := options.get("optimized_attention_override")) not in installed:

            def attend(stock, q, *args, **kwargs):
                return earlier(stock, 3 * q, *args, **kwargs) if earlier else stock(3 * q, *args, **kwargs)

            installed.add(attend)
            options["optimized_attention_override"] = attend

    install(model.model_options["transformer_options"])
    model.add_callback("on_prepare_state", lambda *given: len(given) > 2 and install(given[2]["transformer_options"]))


@patch_node
def previews(model, name):
    def wrapper(executor, noise, latents, sampler, sigmas, mask, callback, *args, **kwargs):
        def preview(step, *rest):
            print(name, step)
            callback(step, *rest)

        print(name, "begins")
        result = executor(noise, latents, sampler, sigmas, mask, preview, *args, **kwargs)
        print(name, "ends")
        return result

    model.add_wrapper("outer_sample", wrapper)


@patch_node
def swaps_a_method(model):
    """Like TeaCache, it gives the network another forward for the length of each call."""
    network = model.get_model_object("diffusion_model")

    def wrapper(apply, args):
        with mock.patch.object(
            network, "forward_orig", lambda *a, **kw: -type(network).forward_orig(network, *a, **kw)
        ):
            return apply(args["input"], args["timestep"], **args["c"])

    model.set_model_unet_function_wrapper(wrapper)


def _sharper(q, *args, **kwargs):
    return comfy.ldm.modules.attention.optimized_attention(4 * q, *args, **kwargs)


class ComfyAttention(torch.nn.Module):
    function = staticmethod(_sharper)


_WITH_KERNELS = ("diffusion_model.blocks.0.self_attn", "diffusion_model.blocks.1.cross_attn")


@patch_node
def names_kernels(model, in_the_model):
    for path in _WITH_KERNELS:
        model.get_model_object(path).comfy_attention = ComfyAttention()
        if not in_the_model:
            model.get_model_object(path).comfy_attention.function = None
            model.add_object_patch(f"{path}.comfy_attention", ComfyAttention())


@patch_node
def overrides_in_modules(model):
    def forward(module, *args, transformer_options, **kwargs):
        options = {"optimized_attention_override": lambda _, *given, **more: _sharper(*given, **more)}
        return own(module, *args, transformer_options=transformer_options | options, **kwargs)

    for path in _WITH_KERNELS:
        model.add_object_patch(f"{path}.forward", types.MethodType(forward, model.get_model_object(path)))


@patch_node
def hooks_itself(model):
    handles, head = [], model.get_model_object("diffusion_model.blocks.0.ffn")
    model.add_callback("on_pre_run", lambda _: handles.append(head.register_forward_hook(lambda *call: -call[2])))
    model.add_callback("on_cleanup", lambda _: handles.pop().remove())


@patch_node
def locked(model):
    lock = threading.Lock()
    around(model, "ffn", lambda module, x: own(module, x) * (2 + lock.locked()))


@patch_node
def switch(model):
    """The switch does nothing on a CPU, so a layer reads it."""
    around(model, "ffn", lambda module, x: own(module, x) * (1 + torch.backends.cuda.matmul.allow_fp16_accumulation))
    for kind, value in (("on_pre_run", True), ("on_cleanup", False)):
        model.add_callback(kind, lambda _, on=value: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", on))


@patch_node
def sees_compiling(model):
    around(model, "ffn", lambda module, x: own(module, x) * (2 if torch.compiler.is_compiling() else 1))


@patch_node
def injected(model):
    """Like a bypass LoRA."""
    linear = model.get_model_object("diffusion_model.blocks.1.self_attn.v")
    weight = torch.randn(linear.weight.shape, generator=torch.Generator().manual_seed(0)) / 8

    def inject(_):
        linear.forward = lambda x: own(linear, x) + x @ weight.to(x)

    model.set_injections(
        "test", [comfy.patcher_extension.PatcherInjection(inject, lambda _: vars(linear).pop("forward", 0))]
    )


@patch_node
def h3_block_sparse(model, **settings):
    patch = block_sparse.Settings(**settings)
    model.add_callback_with_key("on_cleanup", "block_sparse_attention", lambda _: patch.reset())
    for index, block in enumerate(model.get_model_object("diffusion_model").blocks):
        model.set_model_patch_replace(
            block_sparse.make_h3_block_patch(block, index, patch), "dit", "double_block", index
        )


@patch_node
def step_cache(model, threshold=0.25, keeps=lambda first, last: last, wrapped=True):
    """Wan's forward, which reuses the layers' effect while the time moves little. Its layers get no options."""
    network = model.get_model_object("diffusion_model")

    def forward(self, x, t, context, freqs=None, transformer_options=None, **_):
        x = self.patch_embedding(x.float()).to(x.dtype)
        shape, x = x.shape[2:], x.flatten(2).transpose(1, 2)
        e = self.time_embedding(comfy.ldm.wan.model.sinusoidal_embedding_1d(self.freq_dim, t).to(x.dtype))
        given = {"txt": self.text_embedding(context), "vec": self.time_projection(e).unflatten(1, (6, -1)), "pe": freqs}
        if not hasattr(self, "cached"):
            self.cached = {"time": None, "effect": None, "skips": []}
        cached, hooks = self.cached, transformer_options.get("patches_replace", {}).get("dit", {})
        cached["skips"].append(cached["time"] is not None and bool((cached["time"] - t)[0] < 1000 * threshold))
        if cached["skips"][-1]:
            return self.unpatchify(self.head(x + cached["effect"], e), shape)
        results = [x]
        for index, block in enumerate(self.blocks):

            def layer(args, block=block):
                return {"img": block(args["img"], e=args["vec"], freqs=args["pe"], context=args["txt"])}

            hook = hooks.get(("double_block", index), lambda args, extra: extra["original_block"](args))
            results.append(hook(given | {"img": results[-1].clone()}, {"original_block": layer})["img"])
        cached |= {"time": t, "effect": keeps(results[1], results[-1]) - x}
        return self.unpatchify(self.head(results[-1], e), shape)

    replaced = mock.patch.object(network, "forward_orig", types.MethodType(forward, network))

    def wrapper(apply, call):
        if call["timestep"][0] == call["c"]["transformer_options"]["sample_sigmas"][0] and hasattr(network, "cached"):
            del network.cached
        with replaced:
            return apply(call["input"], call["timestep"], **call["c"])

    if wrapped:
        model.set_model_unet_function_wrapper(wrapper)
    else:
        model.add_object_patch("diffusion_model.forward_orig", replaced.new)


@patch_node
def uses_the_network(model, part):
    """A wrapper that sets an attribute on the network that it is handed, and runs this part of that network."""

    def wrapper(executor, x, timestep, context, *args, **kwargs):
        network = executor.class_obj
        module = network.get_submodule(part)
        gain = module(context if part[0] == "t" else x.new_ones(module.in_features)).std() if part else 0
        negated = types.MethodType(lambda self, *given: -type(self).unpatchify(self, *given), network)
        with mock.patch.object(network, "unpatchify", negated):
            return executor(x, timestep, context, *args, **kwargs) * (1 + gain)

    model.add_wrapper("diffusion_model", wrapper)


@dataclasses.dataclass(slots=True)
class Memory:
    results: list
    calls: int


@patch_node
def forecast(model, changes_from=99):
    """After two calls, every other one runs only the head, on a line through the last layer's earlier results."""
    memory = Memory([], 0)

    def wrapper(executor, x, t, context, clip_fea, time_dim_concat, options, **kwargs):
        network, memory = executor.class_obj, options["forecast memory"]
        memory.calls += 1
        if memory.calls > 2 and memory.calls % 2:
            e = network.time_embedding(comfy.ldm.wan.model.sinusoidal_embedding_1d(network.freq_dim, t))
            tokens = network.head((1.5 * memory.results[-1] - 0.5 * memory.results[-2]).to(x.device), e[:, None])
            return network.unpatchify(tokens, [x.shape[2], x.shape[3] // 2, x.shape[4] // 2])

        def last(args, extra):
            out = extra["original_block"](args)
            memory.results.append(out["img"].clone())
            return {"img": 2 * out["img"]} if len(memory.results) > changes_from else out

        options = options | {"patches_replace": {"dit": {("double_block", len(network.blocks) - 1): last}}}
        return executor(x, t, context, clip_fea, time_dim_concat, options, **kwargs)

    model.model_options["transformer_options"]["forecast memory"] = memory
    model.add_wrapper("diffusion_model", wrapper)
