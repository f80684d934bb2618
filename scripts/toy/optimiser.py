"""A training loop that runs for a set time, with Muon for the hidden matrices and Adam for the rest."""

import time
from collections.abc import Callable, Sequence

import torch


def _orthogonalise(update: torch.Tensor) -> torch.Tensor:
    # torch.optim.Muon does this in bf16, which most CPUs emulate at a tenth of the speed.
    x = update.flatten(1)
    tall = x.shape[0] > x.shape[1]
    x = (x.T if tall else x) / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.T if tall else x).reshape(update.shape) * 0.2 * max(x.shape) ** 0.5


def train(
    module: torch.nn.Module,
    matrices: Sequence[torch.nn.Parameter],
    loss_at: Callable[[float], torch.Tensor],
    minutes: float,
    rate: float,
    save: Callable[[], None],
) -> None:
    """Minimise `loss_at(share of the time used)`, and call `save` every minute and at the end."""
    momenta = {matrix: torch.zeros_like(matrix) for matrix in matrices}
    adam = torch.optim.Adam([p for p in module.parameters() if p not in momenta], betas=(0.9, 0.98), fused=True)
    start = saved = time.monotonic()
    losses: list[float] = []
    step = 0
    while (progress := (time.monotonic() - start) / (60 * minutes)) < 1:
        step += 1
        step_rate = rate * min(step / 30, 1, (1 - progress) / 0.6)
        adam.param_groups[0]["lr"] = step_rate
        loss = loss_at(progress)
        module.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        adam.step()
        with torch.no_grad():
            for matrix, momentum in momenta.items():
                if matrix.grad is not None:
                    momentum.lerp_(matrix.grad, 0.07)
                    matrix.mul_(1 - 0.03 * step_rate)
                    matrix.sub_(_orthogonalise(matrix.grad.lerp(momentum, 0.93)), alpha=step_rate)
        losses.append(loss.item())
        if time.monotonic() - saved > 60:
            print(f"{progress:4.0%}  step {step}  loss {sum(losses) / len(losses):.4f}", flush=True)
            save()
            saved, losses = time.monotonic(), []
    save()
