"""The Wan 2.2 I2V template on simulated cards that stand for 8 to 24 GB, against stock."""

import dataclasses
import gc

import pytest
import torch

from sparsp_core.errors import WorkerError
from sparsp_core.planner import layout, planner
from sparsp_core.planner.memory import NoRoomError
from sparsp_core.pool.settings import PoolSettings
from testkit import experts
from testkit.template_job import GIGABYTE, scale_down
from tests.host import test_families, test_vae_decode, test_weights
from tests.host.cards import forget_margins, held_when_vacated, usage
from tests.host.kit import empty, error, job, load_wan, node, ours, pool, pooled, randn, stock, text, with_lora
from tests.simulated_card import machine

pytestmark = pytest.mark.simulated


@pytest.fixture
def cards(machine_with, monkeypatch):
    """Call it with the two cards' gigabytes. So many of the second's are `unseen`: they seem free, but are not."""
    from sparsp_core.engine import pools

    forget_margins()
    with pools.borrow(PoolSettings(devices="0,1"), lambda _: None, lambda: None) as handle:
        handle.started.cards()  # the probes are not scaled down, so they must not run again
        monkeypatch.setattr(handle.started.speeds, "review", lambda _: None)
        handle.started.speeds.by_worker[1].update(handle.started.speeds.by_worker[0])  # a busy machine skews them
        pools.close_idle()
        gc.collect()
        left_by_other_tests = torch.cuda.memory_allocated()  # in this process, where ComfyUI has unloaded its models

    def scaled(first, second, unseen=0):
        found = machine.current().cards
        scale_down(found[0], first, 0)
        scale_down(found[1], second, unseen)
        found[0].total_bytes += left_by_other_tests
        return found

    yield scaled
    forget_margins()


class Template:
    """One step for each expert, at the scaled size of 81 frames of 480p."""

    def __init__(self, models):
        self.size = experts.write(models, experts.QUICK)
        self.bases = [node("UNETLoader", unet_name=f"{name}.safetensors") for name in experts.NAMES]
        self.experts = self.with_loras(1.0)
        self.latent = empty(21, 6, 26)
        image = {"concat_latent_image": randn(1, 16, 21, 6, 26), "concat_mask": torch.ones(1, 1, 21, 6, 26)}
        self.prompt = text(1, tokens=13, **image)
        self.expected = self.by_stock_samplers(self.experts)

    def with_loras(self, strength):
        return [
            node("LoraLoaderModelOnly", model=base, lora_name=f"{name}.safetensors", strength_model=strength)
            for base, name in zip(self.bases, experts.NAMES, strict=True)
        ]

    def by_stock_samplers(self, models):
        same = {"noise_seed": 3, "steps": 2, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
        same |= {"positive": self.prompt, "negative": self.prompt}
        high = {"end_at_step": 1, "return_with_leftover_noise": "enable", "latent_image": self.latent}
        half = node("KSamplerAdvanced", model=models[0], **same, **high)
        low = {"start_at_step": 1, "add_noise": "disable", "latent_image": half}
        return node("KSamplerAdvanced", model=models[1], **same, **low)["samples"]

    def by_our_sampler(self, models=None, **more):
        high, low = models or self.experts
        inputs = job(high, self.latent, positive=self.prompt, negative=self.prompt, steps=2, cfg=1.0)
        return ours(inputs, low_noise_model=low, **{"pool": node("SparSPPool", devices="0,1"), **more})


@pytest.fixture(scope="module")
def template(comfy_base):
    return Template(comfy_base / "models")


@pytest.fixture
def alone(monkeypatch):
    """Only the pool's first worker is used, which spares starting another pool."""
    monkeypatch.setattr(planner, "_layouts", lambda work, cards, _: planner._arrange(work, cards, ((0,),)))


def each(result, key):
    return [worker[key] for worker in result.report["workers"]]


def check(result, template):
    assert error(result.samples, template.expected) < 1e-4
    assert not [note for note in result.report["notes"] if "memory" in note]


@pytest.mark.parametrize("size", [8, 12, 16, 24])
def test_one_card_runs_the_template_and_uses_its_memory(template, cards, alone, size):
    cards(size, size)
    check(result := template.by_our_sampler(), template)
    (resident,), (fetched,) = each(result, "weight_bytes"), each(result, "fetched_bytes")
    assert resident >= (size - 10.5) * GIGABYTE
    assert fetched <= 2.1 * template.size  # each layer once at most


@pytest.mark.parametrize("sizes", [(8, 8), (12, 12), (16, 16), (24, 24), (24, 8), (12, 16)])
def test_a_pair_runs_the_template(template, cards, sizes):
    cards(*sizes)
    earlier = sum(usage("default_stream_upload_bytes"))
    check(result := template.by_our_sampler(), template)
    assert len(result.report["workers"]) == 2
    assert 8 in sizes or sum(usage("default_stream_upload_bytes")) - earlier < 0.001 * template.size


def test_stock_samplers_change_experts_and_nothing_comes_back_from_a_card(template, cards):
    from sparsp_core.ui import progress

    cards(16, 16)
    template.by_our_sampler()
    written_back = usage("unpinned_download_bytes")
    models = [node("SparSPModel", model=model, pool=pool(1, 2)) for model in template.experts]
    assert error(template.by_stock_samplers(models), template.expected) < 1e-4
    report = progress.runs[""].state["report"]
    assert report["traffic"]["weight_bytes"] == 0
    assert usage("unpinned_download_bytes") == written_back
    for worker in report["workers"]:
        assert 0.5 * template.size < worker["weight_bytes"] < template.size


def test_a_new_strength_is_merged_once_by_the_workers_side_by_side_into_the_same_memory(template, cards, monkeypatch):
    from sparsp_core.weights import store

    cards(16, 16)
    template.by_our_sampler()
    made, region, earlier = [], store.Region, usage("unpinned_download_bytes")
    monkeypatch.setattr(store, "Region", lambda size: made.append(size) or region(size))
    result = template.by_our_sampler(weaker := template.with_loras(0.5))
    written_back = [now - then for now, then in zip(usage("unpinned_download_bytes"), earlier, strict=True)]
    cards(1000, 1000)
    expected = template.by_stock_samplers(weaker)
    assert error(result.samples, expected) < 1e-4 < 1e-3 < error(expected, template.expected)
    patched = 2 * (40 * 256 * 256 + 4 * 688 * 256)  # bytes in the matrices that the two LoRAs change
    assert patched < sum(written_back) < 1.05 * patched
    assert min(written_back) > 0.3 * patched
    assert 0 < sum(made) < 0.2 * template.size  # only for the LoRAs


@pytest.mark.parametrize("order", [((0,), (1,)), ((1,), (0,))])
def test_what_fits_is_uploaded_once_and_leaves_when_the_host_loads_a_model(small, vae, monkeypatch, order):
    """Worker 0 shares ComfyUI's card. The planner would order the stages by speeds that a busy machine skews."""
    monkeypatch.setattr(planner, "_layouts", lambda work, cards, _: planner._arrange(work, cards, order))
    inputs = job(small, empty(3))
    first, handle = ours(inputs), ours(inputs)
    assert (each(first, "uploads"), each(handle, "uploads"), each(handle, "fetched_bytes")) == ([1, 1], [0, 0], [0, 0])
    own, far = (each(first, "weight_bytes")[order.index((worker,))] for worker in (0, 1))
    for _ in range(2):  # the second time, ComfyUI finds the VAE in its list
        node("VAEDecode", samples=first.latent, vae=vae)
        beside_host, other = usage("held_bytes")
        assert beside_host < 0.1 * own < far <= other
        again = ours(inputs)
        assert dict(zip(order, each(again, "uploads"), strict=True)) == {(0,): 1, (1,): 0}
        assert again.report["traffic"]["weight_bytes"] == 0
        assert torch.equal(again.samples, first.samples)


@pytest.mark.parametrize("runtime_error", [False, True])
def test_a_worker_that_runs_out_keeps_less_and_the_next_run_remembers(template, cards, runtime_error):
    cards(16, 24, unseen=9)[1].runtime_error = runtime_error
    pids = usage("pid")
    result = template.by_our_sampler()
    assert error(result.samples, template.expected) < 1e-4
    assert "ran out of memory, and now keeps fewer" in result.report["notes"][-1]
    assert usage("pid") == pids
    check(later := template.by_our_sampler(), template)
    assert min(each(later, "weight_bytes")) > 4 * GIGABYTE


def test_running_out_is_an_error_only_with_no_layer_on_the_card(template, cards, monkeypatch):
    from sparsp_core.engine import handle as handles

    rooms, arrange = [], handles.Arrange
    monkeypatch.setattr(handles, "Arrange", lambda **given: rooms.append(given["room"]) or arrange(**given))
    cards(24, 16, unseen=13)
    with pytest.raises(WorkerError, match=r"cuda:1 \(number 1\) ran out of memory"):
        template.by_our_sampler()
    assert 0 in rooms[-2:]
    assert len(rooms) > 4


def test_a_card_that_is_too_small_is_refused_before_anything_is_loaded(template, cards, alone):
    import comfy.model_management as memory

    card = cards(24, 24)[0]
    card.total_bytes, card.unseen_bytes = memory.extra_reserved_memory() + GIGABYTE, 0
    with pytest.raises(NoRoomError, match=r"needs at least 0\.\d+ GB on cuda:0"):
        template.by_our_sampler()


@pytest.mark.parametrize("share", [0, 0.4])
def test_the_workers_pin_within_one_budget(template, cards, monkeypatch, share):
    import comfy.model_management as memory

    from sparsp_core.transport.wiring import ring_bytes

    cards(12, 12)
    budget = share * template.size
    monkeypatch.setattr(memory, "TOTAL_PINNED_MEMORY", 1000, raising=False)
    monkeypatch.setattr(memory, "MAX_PINNED_MEMORY", 1000 + ring_bytes(2) + budget, raising=False)
    for _ in range(2):
        template.by_our_sampler()
    assert 0.8 * budget <= sum(usage("pinned_bytes")) - 2 * ring_bytes(2) <= budget


@pytest.fixture
def decode(cards, monkeypatch):
    """Call it with the cards. It gives the node's status, once its frames are found to be stock's."""
    monkeypatch.setattr(layout, "relative", lambda *_: [1, 1])

    def on(*sizes, unseen=0):
        cards(*sizes, unseen=unseen)
        assert test_vae_decode.miss(test_vae_decode.tiny("wan21"), test_vae_decode.latents("wan21", 2, 8, 16), 2) < 1e-4
        return test_vae_decode.state()

    return on


def test_two_cards_halve_a_decodes_memory_and_one_with_no_room_is_left_out(decode):
    held_when_vacated()  # earlier tests' weights would count
    (alone,), pair = decode(100, 1.7)["workers"], decode(100, 100)["workers"]
    assert [worker["peak_bytes"] < 0.65 * alone["peak_bytes"] for worker in pair] == [True, True]


def test_a_decode_that_runs_out_drops_the_models_weights_and_then_goes_to_the_host(template, cards, decode, caplog):
    cards(24, 24)
    template.by_our_sampler(pool=pool(2))
    assert "on 2 workers" in decode(24, 24, unseen=9)["text"]
    assert sum("ran out of memory" in message for message in caplog.messages) == 1
    assert "ran out of memory on the workers" in decode(24, 24, unseen=22.3)["text"]
    assert "on 2 workers" in decode(24, 24)["text"]


@pytest.fixture
def no_room(monkeypatch):
    """Every layer passes through one slot, and the weights outside the layers stay in RAM."""
    choose = planner.choose

    def without_room(*given):
        estimate = choose(*given)
        return dataclasses.replace(estimate, room=dict.fromkeys(estimate.room, 0))

    monkeypatch.setattr(planner, "choose", without_room)


@pytest.mark.parametrize(("make", "rounding"), test_weights.FORMATS)
def test_every_format_passes_through_a_slot(no_room, make, rounding):
    weights = test_weights.random_models.wan(heads=1, layers=4)
    model, rounding = test_weights.with_rounding(make(weights), rounding)
    inputs = job(with_lora(model, weights, 1), empty(2), steps=2)
    result = ours(inputs)
    assert error(result.samples, stock(inputs)) < rounding
    assert all(worker["fetched_bytes"] > 8 * worker["weight_bytes"] for worker in result.report["workers"])


def test_patched_layers_are_tried_and_run_through_a_slot(no_room):
    model = load_wan("patched", heads=2, layers=4).clone()
    for index, block in enumerate(model.get_model_object("diffusion_model").blocks):
        model.add_object_patch(
            f"diffusion_model.blocks.{index}.ffn.forward", lambda x, f=block.ffn: f[2](f[0](x).sin())
        )
    inputs = job(model, empty(2), steps=2)
    result = ours(inputs, pool=pool(1, 2))
    assert error(result.samples, stock(inputs)) < 1e-4
    assert all(w["kv_bytes"] and w["fetched_bytes"] > 8 * w["weight_bytes"] for w in result.report["workers"])


@pytest.mark.parametrize("family", test_families.NAMES)
def test_every_family_passes_through_a_slot(no_room, family):
    model, case = test_families.model_of(family), test_families.FAMILIES[family][1]("guide", 3, 5)
    got = test_families.sample(node("SparSPModel", model=model, pool=pool(1, 2)), *case)
    assert max(map(error, got, test_families.sample(model, *case))) < 1e-4


def test_vaces_side_layers_travel_with_theirs(no_room):
    model = load_wan("vace_cards", heads=1, layers=4, vace_layers=2, vace_in_dim=96)
    control = {"vace_frames": [randn(1, 32, 3, 6, 10)], "vace_mask": [randn(1, 64, 3, 6, 10)], "vace_strength": [1.0]}
    inputs = job(model, empty(3), positive=text(1, **control), negative=text(2, **control))
    assert error(pooled(inputs, pool=pool(2)), stock(inputs)) < 1e-4
