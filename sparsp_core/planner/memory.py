"""What a job needs of each card's memory, and of the machine's."""

from collections.abc import Sequence

from sparsp_core.errors import InputError
from sparsp_core.planner.work import Card, Work

SLOTS = 2  # for weights that do not stay on a card: one layer is in use while the next arrives
_HIDDEN_COPIES = 16  # live at a layer's peak, with the feed-forward network's wider ones; 12 were measured
_LEAST_HIDDEN_COPIES = 8
_MERGE_BYTES_PER_WEIGHT = 4  # of a layer's weights: merging its largest matrix, beside the first model call
_PROCESS_BYTES = 1_500_000_000  # a worker's own RAM, with torch, ComfyUI and a CUDA context


class NoRoomError(InputError):
    """The job does not fit in memory."""


def _model_call_bytes(work: Work, share: float, layers: int, decodes: float, copies: int) -> int:
    row, (tokens, shared) = work.network.width * work.network.value_bytes, work.most_tokens
    activations = row * copies * (tokens * (share + (1 / 4 if share < 1 else 0)) + shared)
    cached = work.plan.settings.lookahead_latents * work.area * share if len(work.plan.windows) > 1 else 0
    cache = 2 * cached * row * (layers + 1) * max(work.model_calls)
    if not (decodes and work.decoding):
        return int(activations + cache)
    lasting = work.decoding.whole + decodes * work.decoding.memory
    return int(max(activations, decodes * work.decoding.passing) + cache + lasting)


def working_bytes(work: Work, card: Card, share: float, layers: int, decodes: float) -> int:
    """A worker's memory apart from weights, at most: activations, received K/V, the feature cache and the decoder.

    `share` is what it has of a model call's tokens, and `decodes` what it has of the decoder's work.
    """
    merging = _MERGE_BYTES_PER_WEIGHT * work.network.layer_weights
    return _model_call_bytes(work, share, layers, decodes, _HIDDEN_COPIES) + merging + card.overhead


def least_bytes(work: Work, share: float, layers: int, decodes: float) -> int:
    """The memory below which a worker is certain to fail. With more, the job is tried."""
    return _model_call_bytes(work, share, layers, decodes, _LEAST_HIDDEN_COPIES) + max(work.network.layer_bytes)


def streamed_bytes(work: Work, weights: int, room: int) -> int:
    """How much of one expert's `weights` must be fetched for every model call."""
    if work.experts * weights <= room:
        return 0
    return weights - max(0, room - SLOTS * max(work.network.layer_bytes)) // work.experts


def ram_bytes(work: Work, cards: Sequence[Card]) -> int:
    """The most system RAM needed beside ComfyUI's own: each expert's shared weights, and the workers' processes."""
    weights = work.experts * (sum(work.network.layer_bytes) + work.network.other_bytes)
    return weights + len(cards) * _PROCESS_BYTES
