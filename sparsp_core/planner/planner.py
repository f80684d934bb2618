"""Chooses a layout: the cards to use, stages by ranks, the layer split and the exchange."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from sparsp_core.errors import InputError
from sparsp_core.planner import cost, memory, spans
from sparsp_core.planner.layout import Layout, relative
from sparsp_core.planner.memory import NoRoomError
from sparsp_core.planner.schedule import Pass
from sparsp_core.planner.simulate import SimulatedPool, Timeline, simulate
from sparsp_core.planner.windows import plan_windows
from sparsp_core.planner.work import Card, Work

_KEEP_LOADED = 1.03  # a layout whose weights are in place may be this much slower
_STAY_HOME = 1.05  # other machines must make a job this much faster
_SIMULATED_PASSES = 2000


@dataclass(frozen=True, kw_only=True)
class Constraints:
    """What the user's settings and the model's patches demand of a layout."""

    stages: int = 0
    exchange: str = "auto"
    may_drop_cards: bool = False
    whole: bool = False  # a patch needs all of a model call's tokens on one card
    by_heads: bool = False  # an attention override needs whole sequences, so dense attention is shared by heads
    micro_batches: bool = True  # the model and its patches let a layer run on a part of a rank's tokens at a time
    barred: Mapping[int, str] = field(default_factory=dict, hash=False)  # workers that cannot run this job, and why


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A layout with its predicted time and memory."""

    layout: Layout
    seconds: float
    timeline: Timeline
    room: dict[int, int]  # by worker, the memory left for weights
    memory: dict[int, int]  # by worker, what it will hold in all
    reasons: Sequence[str] = ()  # what each other machine does, and why


def _speeds(work: Work, cards: Sequence[Card]) -> list[float]:
    return relative(cards, [cost.speed(work, card) for card in cards])


def _shares(layout: Layout, stage: int) -> dict[int, float]:
    """The largest share of a model call's tokens that each of a stage's workers has."""
    if layout.whole:
        return dict.fromkeys(layout.workers[stage], 1.0)
    return {
        worker: speed / sum(lane.speeds)
        for lane in layout.lanes_for(layout.lanes)
        for worker, speed in zip(lane.workers[stage], lane.speeds, strict=True)
    }


def decode_shares(work: Work, cards: Sequence[Card], layout: Layout) -> dict[int, float]:
    """Each decoding worker's share of the decoder's work."""
    if not work.decoding or not (work.decoding.parts or work.decoding.most > 1):
        return {layout.decoder: 1.0}
    if parts := work.decoding.parts:
        return {worker: len(part) / sum(map(len, parts.values())) for worker, part in parts.items()}
    sizes = {worker: max(1, cards[worker].memory) for worker in spans.home(cards, layout.members)}
    largest = sorted(sizes, key=lambda worker: -sizes[worker])[: work.decoding.most]
    return {worker: sizes[worker] / sum(sizes[other] for other in largest) for worker in largest}


def _room(work: Work, cards: Sequence[Card], layout: Layout, stage: int, layers: int) -> dict[int, int]:
    decodes = decode_shares(work, cards, layout)
    return {
        worker: cards[worker].memory - memory.working_bytes(work, cards[worker], share, layers, decodes.get(worker, 0))
        for worker, share in _shares(layout, stage).items()
    }


def _least(work: Work, cards: Sequence[Card], layout: Layout, stage: int, layers: int) -> dict[int, int]:
    shares, decodes = _shares(layout, stage), decode_shares(work, cards, layout)
    return {worker: memory.least_bytes(work, shares[worker], layers, decodes.get(worker, 0)) for worker in shares}


def _decode_stages(work: Work, cards: Sequence[Card], layout: Layout) -> set[int]:
    return set(map(layout.stage_of, decode_shares(work, cards, layout)))


def _fetching(work: Work, cards: Sequence[Card], room: dict[int, int], weights: int) -> float:
    """Seconds to fetch offloaded weights in each model call, on the slowest link. They pass behind its compute."""
    on_cards = [worker for worker in room if cards[worker].upload_bytes]
    return max((memory.streamed_bytes(work, weights, room[w]) / cards[w].upload_bytes for w in on_cards), default=0.0)


def _split_layers(work: Work, cards: Sequence[Card], layout: Layout, decode_share: float) -> tuple[int, ...]:
    """Deals the layers out one by one, each to the stage that would then finish first and still has room."""
    net, speeds, fastest = work.network, _speeds(work, cards), max(cost.speed(work, card) for card in cards)
    rates = [min(speeds[w] / s for w, s in zip(stage, layout.speeds, strict=True)) for stage in layout.workers]
    rates = [rate * sum(layout.speeds) * fastest for rate in rates]
    decoding = decode_share * work.decode_seconds * work.plan.blocks[-1].stop
    decoding *= (len(work.plan.windows) > 1) / (len(work.plan.windows) * sum(work.model_calls))
    counts, decode_stages = [1] * layout.stages, _decode_stages(work, cards, layout)

    def burden(stage: int) -> tuple[int, float]:
        layers = counts[stage] + 1
        shortage = max(0, *(need - cards[w].memory for w, need in _least(work, cards, layout, stage, layers).items()))
        weights = net.other_bytes + layers * max(net.layer_bytes)
        seconds = max(layers / rates[stage], _fetching(work, cards, _room(work, cards, layout, stage, layers), weights))
        return shortage, seconds + decoding * (stage in decode_stages)

    for _ in range(len(net.layer_bytes) - layout.stages):
        counts[min(range(layout.stages), key=burden)] += 1
    return tuple(sum(counts[:stage]) for stage in range(layout.stages + 1))


def _arrange(work: Work, cards: Sequence[Card], workers: tuple[tuple[int, ...], ...]) -> list[Layout]:
    speeds, stages, ranks = _speeds(work, cards), len(workers), len(workers[0])
    chosen = spans.home(cards, [worker for stage in workers for worker in stage])
    # A token stays with the same rank through all stages, so a rank's share follows its cards in all of them.
    shares = tuple(round(sum(speeds[s[rank]] / speeds[s[0]] for s in workers) / stages, 2) for rank in range(ranks))
    decoder = max(reversed(chosen), key=lambda worker: cards[worker].memory >> 31)
    if work.decoding and work.decoding.worker is not None and work.decoding.worker in chosen:
        decoder = work.decoding.worker
    if work.decoding and work.decoding.parts:
        decoder = next(iter(work.decoding.parts))
    layout = Layout(workers=workers, cuts=(), speeds=shares, decoder=decoder)
    # Nothing is decoded while the queue fills and much after it has drained, so only a share competes with layers.
    splits = dict.fromkeys(_split_layers(work, cards, layout, share) for share in (0, 0.4, 0.7, 1))
    return [dataclasses.replace(layout, cuts=cuts) for cuts in splits]


def _shortened(work: Work) -> Work:
    """The same job on a video that is short enough to simulate quickly."""
    windows = max(24, _SIMULATED_PASSES // len(work.model_calls))
    if len(work.plan.windows) <= windows:
        return work
    latents = windows * work.plan.settings.block_latents + work.plan.settings.context_latents
    plan = plan_windows(work.plan.settings, latents)
    spread = (work.extra[n * len(work.extra) // len(plan.windows)] for n in range(len(plan.windows)) if work.extra)
    return dataclasses.replace(work, plan=plan, extra=tuple(spread))


def _with_exchanges(work: Work, cards: Sequence[Card], layout: Layout, constraints: Constraints) -> Layout:
    lane, (tokens, shared) = layout.lanes_for(min(work.model_calls))[0], work.most_tokens
    stage = cost.as_ranks([cards[worker] for worker in lane.workers[0]])[0]

    def seconds(exchange: str, sparse: bool = False) -> float:
        return cost.layer_seconds(work, stage, lane.speeds, exchange, tokens, tokens, sparse, shared)

    options = ("routed", "ulysses") if constraints.exchange == "auto" else (constraints.exchange,)
    dense = "ulysses" if constraints.by_heads else min(options, key=seconds)
    sparse = min(options, key=lambda exchange: seconds(exchange, True))
    may = constraints.micro_batches and "ulysses" in (dense, *options) and not work.plan.lookahead(0)
    if may and (batching := cost.best_micro_batching(work, stage, lane.speeds, seconds(dense))):
        layout, dense = dataclasses.replace(layout, micro_batching=batching), "ulysses"
    return dataclasses.replace(layout, exchange=sparse if work.sparsity else dense, dense_exchange=dense)


def _shared(lanes: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """A stage's seconds and hop, where each call goes to a lane that is free, so that faster ones take more."""
    return statistics.harmonic_mean([seconds for seconds, _ in lanes]), max(hop for _, hop in lanes)


def estimate(work: Work, cards: Sequence[Card], layout: Layout, constraints: Constraints) -> Estimate:
    net, sparsity, short = work.network, work.sparsity, _shortened(work)
    layout = _with_exchanges(work, cards, layout, constraints)
    room: dict[int, int] = {}
    held: dict[int, int] = {}
    fetching = []
    for stage in range(layout.stages):
        layers = layout.layers(stage)
        for worker, need in _least(work, cards, layout, stage, len(layers)).items():
            if need > cards[worker].memory:
                raise NoRoomError(
                    f"This job needs at least {need / 1e9:.2f} GB on {cards[worker].name} even with the weights "
                    f"offloaded, and it has {cards[worker].memory / 1e9:.2f} GB free. Lower the width and height, "
                    "block_latents or lookahead_latents, disconnect the vae, or add a device."
                )
        weights = net.other_bytes + sum(net.layer_bytes[layers.start : layers.stop])
        own = _room(work, cards, layout, stage, len(layers))
        room |= own
        held |= {worker: cards[worker].memory - max(0, own[worker] - work.experts * weights) for worker in own}
        fetching.append(_fetching(work, cards, own, weights))

    @functools.cache
    def stage_times(model_calls: int, tokens: int, keys: int, sparse: bool, shared: int) -> list[tuple[float, float]]:
        lanes = layout.lanes_for(model_calls)
        by_lane = [cost.stage_seconds(work, cards, lane, tokens, keys, sparse, shared) for lane in lanes]
        slowest = [_shared(own) if work.side_by_side > 1 else max(own) for own in zip(*by_lane, strict=True)]
        each = zip(
            slowest, fetching, cost.network_seconds(work, cards, layout, model_calls, tokens + shared), strict=True
        )
        if work.side_by_side > 1:  # one shot's data travels while another is computed
            return [(max(seconds, fetches, network), hop) for (seconds, hop), fetches, network in each]
        return [(max(seconds, fetches), hop + network) for (seconds, hop), fetches, network in each]

    def model_call(of: Pass) -> list[tuple[float, float]]:
        tokens, shared = short.tokens(of.window)
        keys = tokens + of.uses * short.plan.lookahead(of.window) * work.area
        sparse = bool(sparsity and of.call >= sparsity.dense_calls)
        return stage_times(work.model_calls[of.call], tokens, keys, sparse, shared)

    machine = SimulatedPool(
        stages=layout.stages,
        model_call=model_call,
        decode_stages=tuple(_decode_stages(work, cards, layout)),
        decode_seconds=work.decode_seconds,
    )
    turns = tuple(math.ceil(model_calls / len(layout.lanes_for(model_calls))) for model_calls in work.model_calls)
    timeline = simulate(dataclasses.replace(short, model_calls=turns), machine)
    seconds = work.repeats * timeline.seconds * len(work.plan.windows) / len(short.plan.windows)
    seconds += spans.upload_seconds(work, cards, layout)
    return Estimate(layout=layout, seconds=seconds, timeline=timeline, room=room, memory=held)


def _layouts(work: Work, cards: Sequence[Card], constraints: Constraints) -> Iterator[Layout]:
    speeds = _speeds(work, cards)
    usable = [worker for worker in range(len(cards)) if worker not in constraints.barred]
    by_speed = sorted(usable, key=lambda worker: (-speeds[worker], -(cards[worker].memory >> 31)))
    decoders = set(work.decoding.parts if work.decoding else ())  # those that are in place stay
    for chosen in spans.choices(cards, speeds, by_speed, constraints.may_drop_cards):
        # Named devices are all used, also where that leaves only ranks across a slow network.
        any_ranks = not constraints.may_drop_cards or spans.allows_ranks(work, cards, chosen)
        for stages in range(1, min(len(chosen), len(work.network.layer_bytes)) + 1):
            if len(chosen) % stages == 0 and constraints.stages in (0, stages) and decoders <= set(chosen):
                for workers in spans.grids(cards, chosen, stages):
                    bare = Layout(workers=workers, cuts=(), speeds=(1,) * len(workers[0]))
                    options = _with_lanes(work, cards, bare, constraints)
                    if any_ranks or not all(spans.ranks_span_machines(cards, option) for option in options):
                        yield from _arrange(work, cards, workers)


def _with_lanes(work: Work, cards: Sequence[Card], layout: Layout, constraints: Constraints) -> list[Layout]:
    """Returns a layout with each possible number of lanes. A forced one, or one with a feature cache, has one lane."""
    if constraints.whole:
        return [dataclasses.replace(layout, whole=True, lanes=1 if work.plan.lookahead(0) else layout.ranks)]
    joined = constraints.stages or constraints.exchange != "auto" or work.plan.lookahead(0)
    most, apart = (
        1 if joined else math.gcd(layout.ranks, max(work.model_calls)),
        spans.ranks_span_machines(cards, layout),
    )
    return [dataclasses.replace(layout, lanes=lanes, apart=apart) for lanes in range(1, most + 1) if most % lanes == 0]


def check_stages(stages: int, workers: int, layers: int, may_drop_cards: bool) -> None:
    """Refuses a forced number of stages that no layout has."""
    if stages > layers:
        raise InputError(f"stages is {stages}, but the model has only {layers} layers. Lower it, or set it to 0.")
    if stages > workers or (stages and workers % stages and not may_drop_cards):
        fitting = ", ".join(str(n) for n in range(1, workers + 1) if workers % n == 0)
        raise InputError(
            f"stages is {stages}, which does not divide the number of devices ({workers}). "
            f"Set it to one of {fitting}, or to 0 to let the planner choose."
        )


def choose(work: Work, cards: Sequence[Card], constraints: Constraints, loaded: Layout | None = None) -> Estimate:
    """Returns the fastest layout's estimate. One that is `loaded` wins a near tie, because then no weights move."""
    check_stages(constraints.stages, len(cards), len(work.network.layer_bytes), constraints.may_drop_cards)
    layouts = list(_layouts(work, cards, constraints))
    if loaded and loaded.workers in [layout.workers for layout in layouts]:
        fresh = next(layout for layout in layouts if layout.workers == loaded.workers)
        layouts.append(dataclasses.replace(fresh, cuts=loaded.cuts))
    estimates, refusals = [], []
    for layout in [laned for whole in layouts for laned in _with_lanes(work, cards, whole, constraints)]:
        try:
            estimates.append(estimate(work, cards, layout, constraints))
        except NoRoomError as refusal:
            refusals.append(refusal)
    if not estimates:
        advice = "No layout fits these devices and stages. Set both back to auto and 0."
        raise next(iter(refusals), InputError(" ".join([*dict.fromkeys(constraints.barred.values()), advice])))

    def is_far(option: Estimate) -> bool:
        return any(cards[worker].machine for worker in option.layout.members)

    def score(option: Estimate) -> float:
        in_place = loaded and (option.layout.workers, option.layout.cuts) == (loaded.workers, loaded.cuts)
        return option.seconds * (1 if in_place else _KEEP_LOADED) * (_STAY_HOME if is_far(option) else 1)

    best = min(estimates, key=score)
    near, far = (min((e.seconds for e in estimates if is_far(e) == side), default=None) for side in (False, True))
    return dataclasses.replace(best, reasons=spans.explain(cards, best.layout, near, far))
