"""What a session chooses before its first job: the layout, and whether sparse attention pays."""

import dataclasses
from collections.abc import Callable, Sequence

import comfy.model_management as memory
import torch

from sparsp_core.attention.patterns import Pattern
from sparsp_core.attention.settings import Attention
from sparsp_core.host import arithmetic
from sparsp_core.host.engine.courier import attention_gains, of_another_python
from sparsp_core.host.engine.order import Order, Vae
from sparsp_core.host.engine.pools import Warm
from sparsp_core.host.engine.store import sketch
from sparsp_core.host.mismatch import UnfitError
from sparsp_core.host.model import patches, preferences
from sparsp_core.host.runner.requests import LackingFormats
from sparsp_core.parallel.verdict import Verdict, judge
from sparsp_core.plan import planner
from sparsp_core.plan.layout import Layout
from sparsp_core.plan.memory import NoRoomError
from sparsp_core.plan.work import Decoding, Work

_KEPT_DENSE = "This job began with dense attention, because its pattern was slower on the cards then, and keeps to it."
_PATCHED_DENSE = "This job uses dense attention, because a sparse pattern would reorder the tokens that a patch needs."


class Choices:
    """Each thing that is measured on the planned workers is followed by a new plan. `clear` makes room for the VAE."""

    work: Work
    estimate: planner.Estimate
    next_layout: Layout | None = None  # a faster one, for when the other machines have their weights

    def __init__(
        self, warm: Warm, order: Order, say: Callable[[str], None], clear: Callable[[Work, planner.Estimate], None]
    ) -> None:
        self._warm, self._order = warm, order
        self.cards = warm.started.cards(int(memory.extra_reserved_memory()))
        self.attention, self.verdict, self.notes = order.attention, Verdict(), list[str]()
        for worker, gain in attention_gains(warm.pool, order.models[0], order.grid).items():
            card = self.cards[worker]
            self.cards[worker] = dataclasses.replace(card, attention_flops=gain * card.attention_flops)
        self._barred = self._cannot_run()
        if len(self._barred) == len(self.cards):
            raise UnfitError(" ".join(dict.fromkeys(self._barred.values())).removesuffix("."), "")
        self._find_lacking()
        self._whole = any(model.fit.whole for model in order.models)
        if self._whole and order.attention.pattern.name != "dense":
            self.attention, self.notes = Attention(pattern=Pattern()), [_PATCHED_DENSE]
        self._decodings: Sequence[Decoding | None] = [None]
        if order.vae:
            self._plan_with(order.vae, clear)
        else:
            self._plan()
        if self.attention.pattern.name != "dense":
            say("Choosing each worker's sparse attention kernel")
            while not self.verdict.kernels.keys() >= set(self.estimate.layout.members):
                self._judge()
        if self.work.decoding and self.work.decoding.on_host:
            self.notes.append(self.work.decoding.on_host)
        self.notes += [
            f"{card.name} (worker {worker}) is left out, because the job is faster without it."
            for worker, card in enumerate(self.cards)
            if worker not in (*self.estimate.layout.members, *self._barred) and not card.machine
        ]
        self.notes += dict.fromkeys(self._barred.values())
        self._explain_machines()

    def _cannot_run(self) -> dict[int, str]:
        """The workers that would not give the host's result, with the reason."""
        pool, models, barred = self._warm.pool, self._order.models, {}
        if formats := {form for model in models for form in arithmetic.kernel_formats(model.network)}:
            for worker, lacking in zip(pool.everyone, pool.call(pool.everyone, LackingFormats()), strict=True):
                if needed := " and ".join(sorted(formats.intersection(lacking))):
                    barred[worker] = (
                        f"{self.cards[worker].name} (worker {worker}) is left out, because it lacks the {needed} "
                        "matmul of ComfyUI's card, and would make another video."
                    )
        for worker, card in enumerate(self.cards) if any(model.dtype == torch.bfloat16 for model in models) else ():
            if not card.bf16:
                barred[worker] = (
                    f"{card.name} (worker {worker}) is left out, because it has no bf16. To use it, set fp16 with "
                    "ModelComputeDtype, if the model works in that."
                )
        for worker in of_another_python(pool) if any(model.fit.pickled for model in models) else ():
            name = self.cards[worker].machine
            barred[worker] = f"The machine {name} has another Python, and so cannot run this model's patches."
        return barred

    def _find_lacking(self) -> None:
        models = self._order.models
        for site in self._warm.pool.sites.values():
            held = set.intersection(*(site.shipper.holds(sketch(model)) for model in models))
            for worker in site.workers:
                lacks = frozenset(range(len(models[0].sizes) - 1)) - held
                self.cards[worker] = dataclasses.replace(self.cards[worker], lacks=lacks)

    def _explain_machines(self) -> None:
        self.notes += self.estimate.reasons
        used = {self.cards[worker].machine for worker in self.estimate.layout.members}
        if any(card.lacks and card.machine not in used for card in self.cards):
            stocked = [dataclasses.replace(card, lacks=frozenset()) for card in self.cards]
            layout = planner.choose(self.work, stocked, self._wishes).layout
            for name in {stocked[worker].machine for worker in layout.members} - used - {""}:
                self.next_layout = layout
                self.notes.append(f"The machine {name} gets the weights meanwhile, so that later runs can use it.")

    def _plan_with(self, vae: Vae, clear: Callable[[Work, planner.Estimate], None]) -> None:
        try:
            self._decodings = [needs := vae.needs(self._warm)]
            self._plan()
            if needs.on_host is None:
                clear(self.work, self.estimate)
                self._decodings = vae.place(self._warm, self.cards, self.estimate.layout)
                self._plan()
        except NoRoomError:
            if not (instead := vae.instead(self._warm)):
                raise
            self._decodings = [instead]
            self._plan()

    def _plan(self) -> None:
        order, work = self._order, self._order.work()
        sparsity = work.sparsity if self.attention is order.attention else None
        if sparsity and (ratios := [timing.ratio for timing in self.verdict.timings.values()]):
            sparsity = dataclasses.replace(sparsity, time_share=max(ratios))
        precision = order.settings.link_precision
        work = dataclasses.replace(work, sparsity=sparsity, link_precision=precision)
        by_heads = any(patches.overrides_attention(m.patcher) or preferences.of(m.patcher) for m in order.models)
        self._wishes = wishes = dataclasses.replace(
            order.settings.wishes, whole=self._whole, by_heads=by_heads, barred=self._barred
        )
        if any(model.fit.together for model in order.models):
            work = dataclasses.replace(work, jobs=(1,) * len(work.jobs))
        loaded = self._warm.store.layout_of(order.models[0])
        plans, refusals = [], []
        for option in (dataclasses.replace(work, decoding=decoding) for decoding in self._decodings):
            try:
                plans.append((option, planner.choose(option, self.cards, wishes, loaded)))
            except NoRoomError as refusal:
                refusals.append(refusal)
        if not plans:
            raise refusals[0]
        self.work, self.estimate = min(plans, key=lambda plan: plan[1].seconds)

    def _judge(self) -> None:
        order, model = self._order, self._order.models[0]
        workers = sorted({*self.verdict.kernels, *self.estimate.layout.members})
        heads, width = model.family.attention_shape(model.network)
        self.verdict = judge(self._warm.pool, workers, order.attention, order.grid, heads, width, model.dtype)
        if order.settle("dense" if self.verdict.dense else "sparse") == "dense":
            self.attention, self.notes = Attention(pattern=Pattern()), [self.verdict.note or _KEPT_DENSE]
        for worker, timing in self.verdict.timings.items():
            self.cards[worker] = dataclasses.replace(self.cards[worker], attention_flops=timing.dense_flops)
        if self.verdict.timings or self.attention is not order.attention:
            self._plan()
