"""Eight bits on the link: the error of each value, the bytes, and which messages it touches."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from sparsp_core.errors import InputError
from sparsp_core.pool.requests import Begin
from sparsp_core.pool.settings import PoolSettings
from sparsp_core.transport import precision
from sparsp_core.transport.link import Link, Ranks
from sparsp_core.worker.link_service import LinkService
from testkit.measures import error, with_outliers
from tests.core.meshes import Meshes


def through(*tensors):
    return precision.unpack(*precision.pack(tensors))


@given(
    shape=st.tuples(st.integers(0, 3), st.integers(0, 130), st.integers(0, 5)),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    size=st.sampled_from([0, 1e-4, 1, 1e4]),
)
def test_each_value_is_within_half_a_step_of_its_groups_largest(shape, dtype, size):
    x = (size * torch.randn(shape[1], shape[0], shape[2], generator=torch.manual_seed(0))).to(dtype).transpose(0, 1)
    _, got = through(-3 * x.sign(), x)  # a neighbour of another size shares no group
    assert (got.shape, got.dtype) == (x.shape, dtype)
    for sent, arrived in zip(*(each.flatten(0, 1).float().split(32) for each in (x, got)), strict=True):
        if sent.numel():
            rounding = torch.finfo(dtype).eps * (sent.abs() + torch.finfo(dtype).tiny)
            assert ((arrived - sent).abs() <= 0.54 * sent.abs().amax(0) / 127 + rounding).all()


def test_outlier_channels_cost_the_other_channels_nothing():
    x, usual = with_outliers(100)
    assert error(through(x)[0][..., usual], x[..., usual]) < 0.006


def test_the_largest_half_stays_finite_and_a_fault_stays_visible():
    x = torch.ones(64, 3, dtype=torch.float16)
    x[0] = torch.tensor([65504, torch.nan, torch.inf])
    (got,) = through(x)
    assert got[0, 0] == 65504
    assert not got[0, 1:].isfinite().any()


def test_packing_is_a_few_kernels_and_never_reads_the_card():
    class Counting(TorchDispatchMode):
        launches = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.launches += not func.is_view and "empty" not in func.__name__
            return func(*args, **kwargs or {})

    with Counting() as counted:
        through(*torch.empty(3, 4095, 5, 128, dtype=torch.bfloat16, device="meta").transpose(1, 2))
    assert counted.launches <= 13


@pytest.mark.parametrize("setting", ["exact", "int8"])
def test_only_the_bulk_of_a_run_that_asks_is_packed(setting):
    x, indices = torch.randn(2, 128, 16, generator=torch.manual_seed(0)).half(), torch.arange(999).view(-1, 1)
    with Meshes(2) as meshes:
        sender, reader = (Link(torch.device("cpu"), lambda _, worker=worker: meshes.all[worker]) for worker in (0, 1))
        (service := LinkService()).link = sender
        service.begin(Begin(link_precision=setting))
        for tag in ("kv", "qkv", "out", "hidden", "summary", "partial", "gather"):
            sender.send([1], tag, [indices, x])
            reader.mailbox.put(meshes.get(1))
            same, got = Ranks(reader, [0, 1]).receive(0, tag)
            assert torch.equal(same, indices)
            assert torch.equal(got, x) == (setting == "exact" or tag in ("summary", "partial", "gather"))
            assert error(got, x) < 0.006
    assert reader.meter.counts["kv_bytes"] == 3 * (indices.nbytes + x.nbytes * (17 / 32 if setting == "int8" else 1))


def test_an_unknown_precision_is_named():
    with pytest.raises(InputError, match=r"link_precision is 'fp8'.*exact, int8"):
        PoolSettings(link_precision="fp8")
