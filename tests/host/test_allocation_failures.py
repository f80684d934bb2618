"""Each allocation on a card fails in turn. A run then ends in stock's video or a clear error, and the next is right.

With SPARSP_EVERY_ALLOCATION set, any two calls that differ in a line of their stacks have a turn each.
"""

import itertools
import os

import pytest
import torch

from testkit import random_models
from tests.host import test_vae_decode, test_weights
from tests.host.cards import forget_margins, held_when_vacated
from tests.host.kit import empty, error, job, load, node, ours, pool, pooled, stock, with_lora

pytestmark = pytest.mark.simulated
SWALLOWING = r"weight_adapter|comfy/(lora|quant_ops)\.py|comfy_kitchen"  # these log an exception, and go on


def fault_of(attempt, may_run_out):
    try:
        attempt()
    except Exception as fault:
        if not (may_run_out and (isinstance(fault, torch.OutOfMemoryError) or "out of memory" in str(fault))):
            return repr(fault)[:300]
    return None


@pytest.fixture
def fail_each(machine_with):
    """Call it with `run(turn)`, which checks a job. It returns the places of the allocations that failed."""
    machine = machine_with("4090", "4090")

    def sweep(run):
        faults, held = {}, max(held_when_vacated())
        for turn in itertools.count():
            forget_margins()
            for card in machine.cards:
                card.failing = b"." if os.environ.get("SPARSP_EVERY_ALLOCATION") else SWALLOWING.encode()
                card.runtime_error = turn // 2 % 2
            fault = fault_of(lambda turn=turn: run(turn), may_run_out=True)
            if machine.cards[0].failing:
                break
            place = machine.failure_log.read_text().splitlines()[-1]
            faults[place] = fault or fault_of(lambda turn=turn: run(turn), may_run_out=False)
            if (now := max(held_when_vacated())) > held + 1000:
                faults[place], held = f"{now - held} bytes stay on a card", now
        machine_with("4090", "4090")
        assert not fault
        wrong = [f"{fault} after {place}" for place, fault in faults.items() if fault]
        assert not wrong, "\n".join(wrong)
        return " ".join(faults)

    yield sweep
    forget_margins()


def with_two_strengths(model, weights):
    """Runs take them in turns, so that each merges anew."""
    jobs = [job(with_lora(model, weights, 1, strength), empty(2, 4, 2), steps=1, cfg=1.0) for strength in (1.0, -1.0)]
    return [(inputs, stock(inputs)) for inputs in jobs]


def test_a_job_with_a_lora_and_a_streamed_decode(fail_each, encoded, monkeypatch):
    from sparsp_core.engine.decoding.parallel_vae import ParallelVae

    monkeypatch.setattr(
        ParallelVae, "seconds", lambda *given, timed=ParallelVae.seconds: (0, timed(*given)[0])
    )  # both decode
    weights = random_models.wan(heads=1, layers=1)
    cases = with_two_strengths(load("one_layer", weights), weights)
    vaes = [test_vae_decode.fresh("wan21", num_res_blocks=0) for _ in range(2)]
    frames = [node("VAEDecode", samples={"samples": latents}, vae=vaes[0]) for _, latents in cases]

    def run(turn, vae=vaes[0]):
        encoded.clear()
        inputs, latents = cases[turn % 2]
        assert error(ours(inputs, vae=vae, pool=pool(1, 2), save_output=False).samples, latents) < 1e-4
        assert (torch.cat(encoded[0]) - 255 * frames[turn % 2]).abs().max() < 0.6

    run(1)
    places = fail_each(run)
    for place in ("weight_adapter", "vae_parallel.py", "stage.py", "sparsp-merge", "sparsp-receive", "sparsp-sampler"):
        assert place in places
    assert "models/vae.py" in fail_each(lambda turn: run(turn, vaes[1 - turn % 2]))  # a new decoder's trial and timing


@pytest.mark.parametrize(
    ("make", "place"),
    [
        pytest.param(lambda weights: load("fast", weights, weight_dtype="fp8_e4m3fn_fast"), "stage.py", id="fp8"),
        pytest.param(test_weights.as_gguf, "weight_adapter", id="gguf", marks=pytest.mark.newer),
    ],
)
def test_a_quantised_model_with_a_lora_through_sparsp_model(fail_each, monkeypatch, make, place):
    import comfy.cli_args

    monkeypatch.setattr(comfy.cli_args.args, "fp32_unet", False)
    weights = random_models.wan(heads=1, layers=2)
    cases = with_two_strengths(make(weights), weights)

    def run(turn):
        inputs, latents = cases[turn % 2]
        assert error(pooled(inputs, pool=pool(2)), latents) < 1e-4

    run(1)
    assert place in fail_each(run)
