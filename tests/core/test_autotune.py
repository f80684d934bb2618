"""Never slower for asking: the timing of a pattern against dense attention, and what is made of it."""

import sys
from types import SimpleNamespace

import pytest
import torch

from sparsp_core import disk_cache
from sparsp_core.attention import autotune, benchmark
from sparsp_core.attention.exchanges.call import sdpa
from sparsp_core.attention.exchanges.routed import routed
from sparsp_core.attention.kernels import choice
from sparsp_core.attention.kernels.checks import random_qkv
from sparsp_core.attention.kernels.portable import gathered
from sparsp_core.attention.patterns import Pattern, Radial, Sol, Sparge
from sparsp_core.attention.settings import Attention
from sparsp_core.attention.tiles import Grid
from sparsp_core.engine.fallback import PatternTimings, time_pattern
from sparsp_core.transport import values
from sparsp_core.worker import service as kernel_service

CPU, GRID, RADIAL = torch.device("cpu"), Grid(21, 30, 52), Radial(0.2, True)
PORTABLE = choice.KernelChoice(
    "portable", "portable", "", without_triton="triton does not run (No module named 'triton')"
)
TRITON = choice.KernelChoice("triton", "triton", "")


@pytest.fixture
def verdict(monkeypatch):
    """Judges cards that are each given as their kernel and the ratio that they would measure."""

    def judged(pattern, cards, dtype=torch.float16):
        def ask(worker, request):
            service, (chosen, ratio) = kernel_service.KernelService(), cards[worker]
            service.device = torch.device("cuda")
            monkeypatch.setattr(choice, "choose", lambda *_: chosen)
            monkeypatch.setattr(choice, "for_sol", lambda *_: "comfy-kitchen does not run")
            monkeypatch.setattr(kernel_service, "time_pattern", lambda *_: ratio and autotune.Timing(1e14, ratio))
            return values.unpack(values.pack(service.time_pattern(request), []), [])

        devices = [SimpleNamespace(name=f"card {worker}") for worker in range(len(cards))]
        pool = SimpleNamespace(devices=devices, call=lambda workers, request: [ask(w, request) for w in workers])
        return time_pattern(pool, range(len(cards)), Attention(pattern=pattern), GRID, 12, 128, dtype)

    return judged


def test_a_pattern_stays_unless_it_clearly_loses(verdict):
    assert verdict(RADIAL, [(TRITON, 0.5), (PORTABLE, 1.05), (PORTABLE, None)]) == PatternTimings(
        kernels={0: "triton", 1: "portable", 2: "portable"},
        timings={0: autotune.Timing(1e14, 0.5), 1: autotune.Timing(1e14, 1.05)},
    )
    assert time_pattern(None, [0], Attention(pattern=Pattern()), GRID, 12, 128, torch.float16) == PatternTimings()


def test_one_losing_card_makes_the_job_dense_and_the_note_says_what_to_install(verdict, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    found = verdict(RADIAL, [(TRITON, 0.5), (PORTABLE, 22.0)])
    assert found.dense
    for part in ("card 1", "32,760 tokens", "22.0 times", "SDPA", "No module named", "install the triton-windows"):
        assert part in found.note
    assert "update ComfyUI" not in found.note
    assert "update ComfyUI" in verdict(Sol(1.0), [(PORTABLE, 29.0)]).note
    assert "fp16 or bf16" in verdict(RADIAL, [(PORTABLE, 9.0)], torch.float32).note
    assert "install" not in verdict(RADIAL, [(TRITON, 1.3)]).note


def test_a_timing_is_made_once_for_each_kernel_and_dense_attention(tmp_path, monkeypatch):
    now = [0.0]

    def taking(seconds, work):
        def slow(*args):
            now[0] += seconds
            return work(*args)

        return slow

    def timed(variant, dense_name, dense=sdpa):
        monkeypatch.setattr(autotune, "_timings", {})  # as in a new process
        chosen = choice.KernelChoice("", variant, "", taking(1, gathered))
        return benchmark.time_pattern(
            RADIAL, Grid(3, 10, 10), 2, 16, torch.float32, CPU, chosen, taking(4, dense), dense_name
        )

    def full(*_):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(disk_cache, "_folder", tmp_path)
    monkeypatch.setattr("sparsp_core.timing.clock", lambda _: now[0])
    assert timed("a", "SDPA", full) is None
    assert timed("a", "SDPA") == autotune.Timing(4 * 2 * 16 * 300**2 / 4, 0.25)
    for variant, dense_name, again in (("a", "SDPA", False), ("b", "SDPA", True), ("a", "Sage", True)):
        before = now[0]
        assert timed(variant, dense_name).ratio == 0.25
        assert (now[0] > before) == again


@pytest.mark.parametrize(
    ("grid", "heads", "timed"),
    [(GRID, 12, (21, 12)), (Grid(21, 45, 80), 40, (21, 3)), (Grid(270, 45, 80), 40, (35, 1))],
)
def test_a_large_job_is_timed_on_fewer_heads_and_then_on_fewer_latents(grid, heads, timed):
    grid, heads = benchmark.bounded(grid, heads, 128, torch.float16)
    assert (grid.latents, heads) == timed


@pytest.mark.parametrize("pattern", [Sol(1.0), Sparge(0.5, 0.4)], ids=lambda pattern: pattern.name)
def test_the_made_up_tensors_give_a_dynamic_pattern_its_usual_density(pattern):
    grid, seen = Grid(8, 32, 32), []

    def kernel(q, k, v, mask, prior):
        seen.append(float(mask.allowed.float().mean()))
        return SimpleNamespace(out=q)

    qkv = random_qkv(grid.tokens, 2, 128, CPU, torch.bfloat16)
    routed(benchmark.lone_call(pattern, grid, qkv, choice.KernelChoice("", "", "", kernel), sdpa))
    assert seen == [pytest.approx(pattern.density(grid), abs=0.04)]
