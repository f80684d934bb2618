"""What a job needs of each card's memory, and of the machine's."""

from sparsp_core.plan.work import Work

_HIDDEN_COPIES = 16  # live at a layer's peak, with the feed-forward network's wider ones
_RUNTIME_BYTES = 64 << 20


def working_bytes(work: Work, share: float, layers: int, decodes: bool) -> int:
    """A worker's memory apart from weights: activations, received K/V, the feature cache and the decoder."""
    row, tokens = work.network.width * work.network.value_bytes, work.longest * work.area
    activations = tokens * row * (_HIDDEN_COPIES * share + (4 if share < 1 else 0))
    cached = work.plan.settings.lookahead_latents * work.area * share if len(work.plan.windows) > 1 else 0
    cache = 2 * cached * row * (layers + 1) * max(work.jobs)
    return int(activations + cache + _RUNTIME_BYTES) + (work.decoding.memory if decodes and work.decoding else 0)
