"""Side networks, which stock nodes patch into a model, run on the workers and give stock's result."""

import functools
import gc
import importlib.util
import sys

import pytest
import torch

from sparsp_core.errors import InputError
from testkit import random_models
from tests.host import test_families, variants
from tests.host.kit import blocks, empty, error, job, load, node, ours, pool, pooled, randn, stock, text, with_lora
from tests.host.variants import HEIGHT, WIDTH, Encoder, frames, shown, speech

pytestmark = pytest.mark.newer
LAYOUTS = [(1, 1), (3, 1), (1, 3), (2, 1), (1, 2)]


def model_patch(build):
    import comfy.model_patcher
    import comfy.ops

    network = build(operations=comfy.ops.manual_cast, device="cpu", dtype=torch.float32).requires_grad_(False)
    network.load_state_dict(random_models.randomised(build, seed=4))
    return comfy.model_patcher.ModelPatcher(network, torch.device("cpu"), torch.device("cpu"))


@functools.cache
def wan():
    """InfiniteTalk has forty heads, and Wan's are 128 wide."""
    weights = random_models.wan(heads=5, layers=3, in_dim=36)
    return with_lora(load("wide_i2v", weights), weights, 1, 0.5)


@functools.cache
def talk_network():
    kind = sys.modules[sys.modules["nodes"].NODE_CLASS_MAPPINGS["ModelPatchLoader"].__module__].MultiTalkModelPatch
    return model_patch(functools.partial(kind, in_dim=640, out_dim=16, intermediate_dim=8, num_layers=4))


def talk(speakers=1, length=17, seed=1, **more):
    mode = {"mode": "single_speaker"}
    if speakers == 2:
        left = (torch.arange(WIDTH) < WIDTH // 3).float().expand(1, HEIGHT, WIDTH)
        mode = {"mode": "two_speakers", "mask_1": left, "mask_2": 1 - left}
        mode["audio_encoder_output_2"] = speech(2, 13, 768, seed + 1)
    given = {
        "mode": mode,
        "model": wan(),
        "model_patch": talk_network(),
        "start_image": frames(1, 1),
        "audio_scale": 1.5,
    }
    given |= {"audio_encoder_output_1": speech(0.3 if speakers == 2 else 3, 13, 768, seed), "vae": Encoder()}
    given |= {"positive": text(1), "negative": text(2), "width": WIDTH, "height": HEIGHT, "length": length}
    model, positive, negative, latent, _ = node("WanInfiniteTalkToVideo", **given | more)
    return job(model, latent, positive=positive, negative=negative, steps=2, cfg=1.0)


@functools.cache
def uni3c_network():
    from comfy.ldm.wan.uni3c import WanUni3CControlnet

    widths = dict.fromkeys(("conv_out_dim", "time_embed_dim", "out_proj_dim"), 640)
    return model_patch(functools.partial(WanUni3CControlnet, **widths, dim=96, ffn_dim=64, num_heads=4, num_layers=2))


def controlled(model, seed=1, **more):
    from comfy.model_management import current_loaded_models as loaded

    gc.collect()  # a test's traceback may hold a MODEL and its parent. The stock node fails once both have gone at once
    loaded[:] = [each for each in loaded if each.model is not None]
    given = {"model_patch": uni3c_network(), "vae": Encoder(), "render_video": frames(17, seed), "strength": 0.8}
    return node("WanUni3CControlnetApply", model=model, **given | more)


def uni3c(seed=1):
    return job(controlled(wan(), seed, end_percent=0.6), empty(5, 11, 16), steps=3, cfg=2.0)


def both(seed=1):
    inputs = talk(seed=seed)
    return inputs | {"model": controlled(inputs["model"])}


CASES = {"one speaker": talk, "two speakers": functools.partial(talk, 2), "uni3c": uni3c, "both": both}


@functools.cache
def stocks(name):
    expected = stock(CASES[name]())
    assert error(stock(CASES[name](seed=5)), expected) > 1e-3
    return expected


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_equals_stock(name, layout):
    assert error(pooled(CASES[name](), pool=pool(*layout)), stocks(name)) < 1e-4
    report = shown()["report"]
    assert (report["layout"]["stages"], report["layout"]["ranks"], report["notes"]) == (*layout, [])


def test_a_stage_holds_only_its_own_layers_of_a_side_network():
    held = []
    for inputs in (talk() | {"model": wan()}, talk()):
        pooled(inputs, pool=pool(3))
        held.append([worker["weight_bytes"] for worker in shown()["report"]["workers"]])
    one_layer = sum(weight.nbytes for weight in talk_network().model.blocks[0].parameters())
    assert [round((with_it - without) / one_layer, 1) for without, with_it in zip(*held, strict=True)] == [1, 1, 1]


@pytest.mark.parametrize("name", CASES)
def test_one_block_is_stocks_clip(name):
    assert error(ours(CASES[name](), pool=pool(1, 2)).samples, stocks(name)) < 1e-4


@pytest.mark.parametrize("speakers", [1, 2])
def test_a_long_talk_equals_the_stock_nodes_extension(speakers):
    """Stock gets its last latents back where it would decode and encode them, and the speech of the whole video."""
    inputs = talk(speakers, length=49)
    got = ours(inputs, blocks=blocks("auto", 4, -1, noise_mode="independent"))
    assert (got.report["settings"]["context_mode"], got.report["settings"]["fps"]) == ("chain", 25)
    import comfy.sample

    sound = inputs["model"].model_options["transformer_options"]["audio_embeds"]
    noise = comfy.sample.prepare_noise(inputs["latent_image"]["samples"], inputs["seed"])

    def clip(start, stop, **more):
        made = talk(speakers, length=4 * (stop - start) - 3, **more)
        made["model"].model_options["transformer_options"]["audio_embeds"] = sound[:, start:stop]
        return variants.with_noise(made, noise[:, :, start:stop])

    class Returning(Encoder):
        def encode(self, pixels):
            return video[:, :, -3:] if len(pixels) == 9 else super().encode(pixels)

    video = clip(0, 7)
    for start, stop in (4, 11), (8, 13):
        video = torch.cat([video, clip(start, stop, previous_frames=frames(9, 1), vae=Returning())[:, :, 3:]], 2)
    assert error(got.samples, video) < 1e-4


def test_what_cannot_be_long_is_refused():
    with pytest.raises(InputError, match="Uni3C ControlNet, whose video cannot be cut"):
        ours(uni3c(), blocks=blocks(block=2, context=1))
    with pytest.raises(InputError, match="Disconnect previous_frames"):
        ours(talk(previous_frames=frames(9, 1)))
    with pytest.raises(InputError, match="audio_embeds of 5 latents, but latent_image has 9"):
        ours(talk() | {"latent_image": empty(9, 12, 16), "positive": text(1), "negative": text(2)})


def test_a_jobs_identity_follows_the_side_networks_input_and_not_its_memory():
    from sparsp_core.models.loading.controlnets import ControlNets
    from sparsp_core.storage.fingerprint import fingerprint

    def identity(model):
        return fingerprint(ControlNets(model).decisive_options())

    inputs = uni3c()
    before = identity(inputs["model"])
    stock(inputs)
    assert identity(inputs["model"]) == before == identity(uni3c()["model"]) != identity(uni3c(2)["model"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_h3s_controlnet_equals_stock(layout):
    if not importlib.util.find_spec("comfy.ldm.minimax.controlnet"):
        pytest.skip("needs a ComfyUI that has MiniMax H3's ControlNet")
    from comfy.ldm.minimax.controlnet import MiniMaxH3FunControl

    variants.extra("minimax_h3")
    shape = {"hidden_size": 384, "num_attention_heads": 3, "ffn_hidden_size": 64, "time_embed_dim": 64}
    network = model_patch(functools.partial(MiniMaxH3FunControl, injection_layers=(0, 3), **shape))
    vae = Encoder(24, 16)
    vae.encode = lambda pixels: randn(1, 24, 2, 6, 14)
    plain, given = test_families.model_of("minimax"), test_families.minimax_case("image", 2, 3)
    model = node("MiniMaxH3FunControlNetApply", model=plain, model_patch=network, vae=vae, control_video=frames(5, 1))
    expected = test_families.sample(model, *given)
    got = test_families.sample(node("SparSPModel", model=model, pool=pool(*layout)), *given)
    assert max(map(error, got, expected)) < 1e-4 < 1e-2 < error(test_families.sample(plain, *given)[0], expected[0])
    assert shown()["report"]["notes"] == []
