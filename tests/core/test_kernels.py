"""The portable kernel, and how a device chooses among kernels."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsp_core import disk_cache
from sparsp_core.attention import autotune
from sparsp_core.attention.kernels import dense
from sparsp_core.attention.kernels.checks import check_kernel
from sparsp_core.attention.kernels.portable import gathered, in_batches
from sparsp_core.attention.mask import TileMask, attend, plain
from sparsp_core.attention.packing import Packing
from tests.core.test_patterns import generator, seeds

CPU = torch.device("cpu")
sizes = st.lists(st.integers(1, 130), min_size=1, max_size=5)


def packed(*sizes):
    return Packing(torch.tensor(sizes), CPU)


@given(seeds, sizes, sizes, st.booleans())
def test_the_portable_kernel_equals_the_plain_one(seed, q_sizes, k_sizes, by_head):
    random = generator(seed)
    q, k, v = (torch.randn(3, sum(sizes), 16, generator=random) for sizes in (q_sizes, k_sizes, k_sizes))
    allowed = torch.rand(3 if by_head else 1, len(q_sizes), 7, generator=random) < 0.5
    keys = Packing(torch.tensor(k_sizes), CPU, torch.randperm(7, generator=random)[: len(k_sizes)])
    mask = TileMask(allowed, packed(*q_sizes), keys)
    for kernel in (gathered, in_batches):
        torch.testing.assert_close(kernel(q, k, v, mask), plain(q, k, v, mask), atol=1e-5, rtol=1e-5)


def test_the_portable_kernel_takes_long_rows_and_large_scores():
    q, k, v = torch.randn(3, 1, 2500, 16, generator=generator(0))
    mask = TileMask(torch.ones(1, 1, 2, dtype=torch.bool), packed(100), packed(1250, 1250))
    for scale in (1, 60):
        scaled = scale * q[:, :100]
        torch.testing.assert_close(gathered(scaled, k, v, mask), plain(scaled, k, v, mask), atol=2e-4, rtol=1e-4)


def test_the_portable_kernel_never_reads_a_masked_key():
    q, k, v = torch.randn(3, 2, 300, 16, generator=generator(0))
    k[:, 128:256] = v[:, 128:256] = torch.nan
    tiles = packed(128, 128, 44)
    assert gathered(q, k, v, TileMask(torch.tensor([[[True, False, True]] * 3]), tiles, tiles)).out.isfinite().all()


@given(seeds, st.lists(st.sampled_from([1, 16, 64]), min_size=1, max_size=9))
def test_tiles_of_any_sizes_have_their_means(seed, sizes):
    x = torch.randn(2, sum(sizes), 4, generator=generator(seed))
    torch.testing.assert_close(packed(*sizes).means(x), torch.stack([tile.mean(1) for tile in x.split(sizes, 1)], 1))


def test_a_kernel_that_is_wrong_or_broken_is_passed_over():
    def broken(*_):
        raise ImportError("no compiler")

    ways = {
        "forgetful": lambda q, k, v, mask, prior: gathered(q, k, v, mask),
        "unpooled": lambda q, k, v, mask, prior: gathered(
            q, k, v, TileMask(mask.allowed, mask.queries, mask.keys), prior
        ),
        "broken": broken,
        "good": gathered,
    }
    check = functools.partial(check_kernel, device=CPU, dtype=torch.bfloat16, width=128)
    winner, verdicts = autotune.fastest_correct(ways, check, lambda _: None, CPU, "")
    assert winner == "good"
    assert [*verdicts.values()][:3] == [
        "forgetful gives wrong results",
        "unpooled gives wrong results",
        "broken does not run (ImportError: no compiler)",
    ]


def test_times_are_remembered_but_the_winner_and_the_failures_are_checked_again(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_folder", tmp_path)
    monkeypatch.setattr(autotune, "best_time", lambda work, *_: work())

    def start(failing):
        checked, timed = [], []

        def check(seconds):
            checked.append(seconds)
            assert seconds != failing

        ways = {"slow": 3, "middling": 2, "fast": 1}
        winner, _ = autotune.fastest_correct(ways, check, lambda seconds: timed.append(seconds) or seconds, CPU, "test")
        return winner, checked, timed

    assert start(failing=1) == ("middling", [3, 2, 1], [3, 2])
    assert start(failing=None) == ("fast", [1], [1])  # as after installing Triton
    assert start(failing=None) == ("fast", [1], [])
    assert start(failing=1) == ("middling", [1, 2], [])


def test_a_full_card_is_not_held_against_a_kernel():
    def check(_):
        raise torch.cuda.OutOfMemoryError

    with pytest.raises(torch.cuda.OutOfMemoryError):
        autotune.fastest_correct({"any": None}, check, lambda _: None, CPU, "")


@pytest.mark.parametrize("operator", dense.OPERATORS.values(), ids=dense.OPERATORS)
def test_each_cuda_operator_gives_one_log_sum_exp_for_each_query(operator):
    """PyTorch's meta kernels check the arguments, and give the shapes that the real ones do."""
    q, k = (torch.empty(3, tokens, 128, dtype=torch.float16, device="meta") for tokens in (203, 333))
    out, lse = operator(q, k, k)
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, (3, 203), torch.float32)


def test_only_an_operator_that_pytorch_offers_and_that_is_right_is_chosen(monkeypatch):
    def base_two(q, k, v):
        out, lse = attend(q, k, v)
        return out, lse * 1.4427

    monkeypatch.setattr(autotune, "best_time", lambda *_: 1.0)
    monkeypatch.setattr(dense, "_GUARDS", dict.fromkeys(dense._GUARDS, lambda _: False))
    monkeypatch.setattr(dense, "OPERATORS", {"base two": base_two, **dense.OPERATORS})
    name, reason = dense.choose_operator.__wrapped__(CPU, torch.float32, 16)
    assert name == "memory-efficient"
    assert "base two gives wrong results; cuDNN does not run (NotImplementedError: PyTorch does not offer" in reason
