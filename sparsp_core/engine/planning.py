"""Planning: a function from a request and a pool's facts to a plan. It asks no worker, and writes nothing."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sparsp_core.attention.patterns import Pattern
from sparsp_core.attention.settings import Attention
from sparsp_core.engine.fallback import PatternTimings
from sparsp_core.engine.request import SampleRequest
from sparsp_core.planner import cost, planner
from sparsp_core.planner.layout import Layout, relative
from sparsp_core.planner.memory import NoRoomError
from sparsp_core.planner.work import Card, Decoding, Work

_KEPT_DENSE = "This job began with dense attention, because its pattern was slower on the cards then, and keeps to it."
_PATCHED_DENSE = "This job uses dense attention, because a sparse pattern would reorder the tokens that a patch needs."


@dataclass(frozen=True, kw_only=True)
class PoolFacts:
    """What was measured on a pool for one request."""

    cards: Sequence[Card]
    barred: Mapping[int, str]  # the workers that would not give ComfyUI's result, with the reason
    loaded: Layout | None  # the layout in which the workers already hold the model
    decodings: Sequence[Decoding | None] = (None,)  # the ways to decode that the plan chooses from
    pattern: PatternTimings = field(default_factory=PatternTimings)
    began_with: str | None = None  # "dense" or "sparse", for a job that is under way


@dataclass(frozen=True, kw_only=True)
class ExecutionPlan:
    """How a request runs on a pool: its windows and decoder (in `work`), its layout and its attention."""

    work: Work
    cards: Sequence[Card]
    estimate: planner.Estimate
    attention: Attention
    timed_choice: str | None  # "dense" or "sparse", if timing the pattern decided between them
    kernels: Mapping[int, str]  # each worker's sparse kernel
    untimed_workers: list[int]  # the plan is provisional until the pattern has been timed on these
    next_layout: Layout | None  # a faster one, for when other machines have their weights
    notes: list[str]

    @property
    def layout(self) -> Layout:
        return self.estimate.layout

    @property
    def sparse(self) -> bool:
        return self.attention.pattern.name != "dense"

    def gain(self, compute_seconds: Sequence[float], seconds: float) -> float:
        """Estimates how many times as fast as on its fastest card a run was, from the time that each worker computed.

        That time has the work that every rank repeats, so the simulated gain bounds it.
        """
        work, cards = self.work, [self.cards[worker] for worker in self.layout.members]
        if len(cards) == 1:
            return 1.0
        speeds = relative(cards, [cost.speed(work, card) for card in cards])
        gain = sum(own * speed for own, speed in zip(compute_seconds, speeds, strict=True)) / seconds
        decoding = work.decode_seconds * work.plan.blocks[-1].stop * len(work.decoding.parts if work.decoding else ())
        with contextlib.suppress(NoRoomError):
            fastest = dataclasses.replace(cards[speeds.index(max(speeds))], machine="", lacks=frozenset())
            whole = Layout(workers=((0,),), cuts=(0, len(work.network.layer_bytes)), speeds=(1,))
            alone = planner.estimate(dataclasses.replace(work, decoding=None), [fastest], whole, planner.Constraints())
            gain = min(gain, (alone.seconds + work.repeats * decoding) / self.estimate.seconds)
        return round(gain, 2)


def _fastest(work: Work, facts: PoolFacts, constraints: planner.Constraints) -> tuple[Work, planner.Estimate]:
    plans, refusals = [], []
    for option in (dataclasses.replace(work, decoding=decoding) for decoding in facts.decodings):
        try:
            plans.append((option, planner.choose(option, facts.cards, constraints, facts.loaded)))
        except NoRoomError as refusal:
            refusals.append(refusal)
    if not plans:
        raise refusals[0]
    return min(plans, key=lambda each: each[1].seconds)


def _layout_once_uploaded(
    work: Work, cards: Sequence[Card], constraints: planner.Constraints, layout: Layout
) -> tuple[Layout | None, set[str]]:
    """The layout that would win if every machine had the weights, and the machines that it adds, if any."""
    used = {cards[worker].machine for worker in layout.members}
    if not any(card.lacks and card.machine not in used for card in cards):
        return None, set()
    better = planner.choose(work, [dataclasses.replace(card, lacks=frozenset()) for card in cards], constraints).layout
    added = {cards[worker].machine for worker in better.members} - used - {""}
    return better if added else None, added


def plan(request: SampleRequest, work: Work, facts: PoolFacts) -> ExecutionPlan:
    """Returns the fastest way to run the request. Raises NoRoomError if no layout fits on the cards."""
    models, timed, asked_sparse = request.models, facts.pattern, request.attention.pattern.name != "dense"
    whole = any(model.findings.whole for model in models)
    choice = facts.began_with or ("dense" if timed.dense else "sparse") if timed.kernels else None
    notes = [_PATCHED_DENSE] if asked_sparse and whole else [timed.note or _KEPT_DENSE] if choice == "dense" else []
    sparse = asked_sparse and not notes
    sparsity = work.sparsity if sparse else None
    if sparsity and timed.timings:
        sparsity = dataclasses.replace(sparsity, time_share=max(timing.ratio for timing in timed.timings.values()))
    serial = any(model.findings.serial for model in models)
    one_batch = any(model.findings.one_batch for model in models)
    model_calls = (1,) * len(work.model_calls) if one_batch else work.model_calls
    work = dataclasses.replace(
        work, sparsity=sparsity, link_precision=request.pool.link_precision, model_calls=model_calls
    ).as_batch(len(facts.cards) - len(facts.barred))
    by_heads = any(model.patches.attention_override for model in models)
    constraints = dataclasses.replace(
        request.pool.constraints,
        stages=request.pool.constraints.stages or int(not whole and serial),
        whole=whole,
        by_heads=by_heads,
        micro_batches=all(model.allows_micro_batches for model in models),
        barred=facts.barred,
    )
    work, estimate = _fastest(work, facts, constraints)
    members = estimate.layout.members
    next_layout, added = _layout_once_uploaded(work, facts.cards, constraints, estimate.layout)
    notes += [work.decoding.on_host] if work.decoding and work.decoding.on_host else []
    notes += [
        f"{card.name} (worker {worker}) is left out, because the job is faster without it."
        for worker, card in enumerate(facts.cards)
        if worker not in (*members, *facts.barred) and not card.machine
    ]
    notes += [*dict.fromkeys(facts.barred.values()), *estimate.reasons]
    notes += [f"The machine {name} gets the weights meanwhile, so that later runs can use it." for name in added]
    return ExecutionPlan(
        work=work,
        cards=facts.cards,
        estimate=estimate,
        attention=request.attention if sparse or not asked_sparse else Attention(pattern=Pattern()),
        timed_choice=choice,
        kernels=timed.kernels if sparse else {},
        untimed_workers=[worker for worker in members if worker not in timed.kernels] if sparse else [],
        next_layout=next_layout,
        notes=notes,
    )
