"""Checks a schedule of noise levels, because a broken one would else be blamed on the sampler or the model."""

from torch import Tensor

from sparsp_core.errors import InputError

_CAUSE = (
    "A scheduler whose shift follows the latent's length, like LTXVScheduler, breaks down on a long video. "
    "Disconnect its latent input, or give it a latent that is only as long as the model was trained on."
)


def _idle(sigmas: Tensor) -> int:
    return int((sigmas[1:] == sigmas[:-1]).sum())


def check(sigmas: Tensor) -> None:
    """For sigmas that another node made."""
    if not sigmas.isfinite().all():
        raise InputError(f"sigmas has NaN or infinite values. {_CAUSE}")
    if 2 * _idle(sigmas) > len(sigmas):
        raise InputError(
            f"sigmas repeats itself, so {_idle(sigmas)} of its {len(sigmas) - 1} steps do nothing. {_CAUSE}"
        )


def notes(sigmas: Tensor) -> list[str]:
    if idle := _idle(sigmas):
        return [
            f"{idle} of {len(sigmas) - 1} steps do nothing, because their sigmas repeat. Use fewer steps, or if the "
            "scheduler is given the latent, as LTXVScheduler is, disconnect that."
        ]
    return []
