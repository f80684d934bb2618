"""Weights from a master copy, through a card's slots, with torch alone."""

import collections
import itertools
import threading
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsp_core.out_of_memory import is_out_of_memory
from sparsp_core.transport.regions import File, Region
from sparsp_core.weights.hardware import Cuda
from sparsp_core.weights.prefetch import Prefetcher
from sparsp_core.weights.residency import Offloader, Residency, evenly
from sparsp_core.weights.shared import ModuleSize, PartState, SharedAddress, SharedWeights, lay_out

LAYERS, WIDTH = 12, 256
LAYER_BYTES = 4 * WIDTH * WIDTH


@pytest.fixture(params=[pytest.param("cuda:0", marks=pytest.mark.gpu)])
def residency(request):
    residency = Residency(Cuda(torch.device(request.param)))
    yield residency
    for model in list(residency.offloaders):
        residency.remove(model)


class Chain:
    """A matrix for each layer. Every other one lies in a file."""

    def __init__(self, residency, folder, seed, written=True):
        generator = torch.Generator().manual_seed(seed)
        self.matrices = [torch.randn(WIDTH, WIDTH, generator=generator) / 16 for _ in range(LAYERS)]
        (path := folder / f"{seed}").write_bytes(b"".join(matrix.numpy().tobytes() for matrix in self.matrices))
        self.places = {id(matrix): n * LAYER_BYTES for n, matrix in enumerate(self.matrices) if n % 2}
        self.parts = [*({"layer": {"weight": matrix}} for matrix in self.matrices), {}, {}]
        parts = lay_out(
            [{name: ModuleSize.of(state, self.locate) for name, state in part.items()} for part in self.parts]
        )
        self.region = Region(parts[-1].stop)
        self.weights = SharedWeights(SharedAddress(self.region.address, File.at(str(path)), parts))
        self.residency, self.name, self.bound = residency, str(seed), {}
        residency.offloaders[self.name] = Offloader(SharedWeights(self.weights.contents), range(LAYERS), self)
        self.counts = collections.Counter()
        for index in range(LAYERS + 2) if written else (LAYERS, LAYERS + 1):
            self.write(index)

    def locate(self, tensor):
        return self.places.get(id(tensor))

    def write(self, index):
        self.weights.write(index, self.parts[index].items(), PartState.FINAL, self.locate)

    def bind(self, part, modules):
        self.bound[part] = modules

    def unbind(self, part):
        del self.bound[part]

    def run(self, during=lambda _: None):
        """Its error against the same matrices in RAM."""
        self.counts.clear()
        link = SimpleNamespace(check=lambda: None, meter=SimpleNamespace(counts=self.counts, enter=lambda _: None))
        expected = torch.ones(4096, WIDTH)
        x = expected.to(self.residency.hardware.device)
        with Prefetcher(self.residency, self.residency.offloaders[self.name], range(LAYERS), link) as prefetcher:
            for index in range(LAYERS):
                with prefetcher.layer(index):
                    torch.cuda._sleep(20_000_000)  # so that a slot which is filled too early shows
                    during(index)
                    x = x @ self.bound[index]["layer"]["weight"]
        for matrix in self.matrices:
            expected = expected[:1] @ matrix
        return float((x.cpu() - expected).abs().max())


@pytest.mark.parametrize("layers", [0, 1, 2, 5, 14, 24])
def test_two_experts_share_the_room_and_give_the_right_result(residency, tmp_path, layers):
    experts = [Chain(residency, tmp_path, seed) for seed in (0, 1)]
    residency.arrange(["0", "1"], layers * LAYER_BYTES, 5 * LAYER_BYTES)
    assert max(expert.run() for expert in experts * 3) < 1e-3
    resident = LAYERS if layers == 24 else max(0, layers - 2) // 2
    assert [expert.counts["fetched_bytes"] // LAYER_BYTES for expert in experts] == [LAYERS - resident] * 2
    pinned = sum(memory.nbytes for offloader in residency.offloaders.values() for memory in offloader.pinned.values())
    assert pinned == (0 if layers == 24 else 5 * LAYER_BYTES)


def test_a_model_that_is_not_in_use_keeps_what_room_is_left_and_vacating_drops_all(residency, tmp_path):
    first, second = (Chain(residency, tmp_path, seed) for seed in (0, 1))
    for expert, fetched in ((first, 12), (second, 12), (first, 8), (first, 0)):
        residency.arrange([expert.name], 16 * LAYER_BYTES, 0)
        assert expert.run() < 1e-3
        assert expert.counts["fetched_bytes"] == fetched * LAYER_BYTES
    residency.offload()
    assert not first.bound
    assert not second.bound


def test_the_next_layer_is_fetched_while_this_one_computes(residency, tmp_path):
    card, copies = residency.hardware, threading.Semaphore(0)
    copy = card.copy
    card.copy = lambda pairs: (copy(pairs), pairs[-1][0].numel() and copies.release())
    chain, ahead = Chain(residency, tmp_path, 0), []
    residency.arrange(["0"], 2 * LAYER_BYTES, 0)

    def await_next(index):
        if index == 0:
            copies.acquire()
        ahead.append(index + 1 == LAYERS or copies.acquire(timeout=20))

    assert chain.run(await_next) < 1e-3
    assert all(ahead)


def test_a_job_begins_on_the_first_layers_while_later_ones_are_still_to_be_written(residency, tmp_path):
    chain = Chain(residency, tmp_path, 0, written=False)
    residency.arrange(["0"], 6 * LAYER_BYTES, 0)
    chain.write(0)
    assert chain.run(lambda index: index + 1 < LAYERS and chain.write(index + 1)) < 1e-3


def test_a_job_that_is_given_up_leaves_nothing_wrong_behind(residency, tmp_path):
    chain = Chain(residency, tmp_path, 0)
    residency.arrange(["0"], 6 * LAYER_BYTES, 0)
    with pytest.raises(ZeroDivisionError):
        chain.run(lambda index: 1 / (index - 3))
    assert chain.run() < 1e-3


def test_a_file_that_has_changed_is_named(tmp_path):
    (path := tmp_path / "model").write_bytes(b"before")
    file = File.at(str(path))
    path.write_bytes(b"and after")
    with pytest.raises(OSError, match="model has changed since ComfyUI loaded it"):
        file.map()


@given(st.integers(0, 30), st.integers(1, 70), st.integers(1, 70))
def test_the_layers_that_stay_are_spread_evenly(first, count, kept):
    order = evenly(layers := range(first, first + count))
    assert sorted(order) == list(layers)
    staying = [*sorted(order[:kept]), layers.stop]
    assert staying[0] == first
    assert max(b - a for a, b in itertools.pairwise(staying)) <= 2 * count / kept + 1


def test_running_out_is_recognised_and_the_card_works_afterwards(residency):
    card = residency.hardware
    with pytest.raises(RuntimeError) as failure:
        residency.allocate(1 << 50)
    assert is_out_of_memory(failure.value)
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))
    card.recover()
    assert card.upload(torch.ones(3)).sum() == 3
    assert card.memory().free > 0
