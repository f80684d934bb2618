"""The queue's model: stock samplers for blocks, and stock conditioning for windows that run on the pool."""

import functools
import itertools
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import comfy.model_base
import comfy.sampler_helpers
import comfy.samplers
import torch
from torch import Tensor

from sparsp_core.denoise.block_queue import Flight
from sparsp_core.denoise.coroutine import Coroutine, Returned
from sparsp_core.denoise.journal import Journal
from sparsp_core.denoise.keeper import LOG_LIMIT
from sparsp_core.denoise.noise import block_seed
from sparsp_core.denoise.sampler import Question, Sampler
from sparsp_core.host.engine.session import Session
from sparsp_core.host.families.base import Args
from sparsp_core.host.model.model import Model, joined
from sparsp_core.host.sampling import forms, samplers
from sparsp_core.host.sampling.conditioning import Cutter
from sparsp_core.host.sampling.framing import Framing
from sparsp_core.host.sampling.guiders import Call, HeldOpen, WindowGuider
from sparsp_core.host.sampling.task import Task
from sparsp_core.host.sampling.texts import PreparedTexts
from sparsp_core.parallel.dispatch import Caching, Dispatcher, Item
from sparsp_core.parallel.job import Outcome
from sparsp_core.patches.windows import WindowStates
from sparsp_core.plan.schedule import Pass
from sparsp_core.pool.pool import Pending

_CPU = torch.device("cpu")
_LEAST_LOG = 2 << 30  # bytes of the network's outputs that the journal may always have


@dataclass(frozen=True)
class _Flight:
    requests: list[Pending[Outcome]]
    prediction: Callable[[], Any]

    @property
    def done(self) -> bool:
        return Dispatcher.done(self.requests)


@dataclass(frozen=True)
class _Framed:
    flight: Flight
    framing: Framing

    @property
    def done(self) -> bool:
        return self.flight.done

    def prediction(self) -> Tensor:
        return self.framing.rows(self.flight.prediction())


class _GuidedFlight:
    """A window's guider at work. It may call the network several times, or not at all."""

    def __init__(
        self, guider: Coroutine, submit: Callable[[Call], _Flight], state: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._guider, self._submit, self._own_state = guider, submit, state
        self._go_on(None)

    def _go_on(self, output: Any) -> None:
        with self._own_state():
            event = self._guider.send(output)
            self._state = event if isinstance(event, Returned) else self._submit(event)

    @property
    def done(self) -> bool:
        while isinstance(self._state, _Flight) and self._state.done:
            self._go_on(self._state.prediction())
        return isinstance(self._state, Returned)

    def prediction(self) -> Tensor:
        assert isinstance(self._state, Returned)
        return self._state.value


class PoolDenoiser:
    """`replayed` counts the passes that were made again from the journal alone, to give their patches their state."""

    def __init__(
        self,
        task: Task,
        latents: Tensor,
        session: Session,
        journal: Journal,
        stepped: Callable[[int, int, Tensor | None], None],
    ) -> None:
        self._journal, self._log_limit, self.replayed = journal, max(LOG_LIMIT * latents.nbytes, _LEAST_LOG), 0
        self._task, self._recipe, self._plan = task, task.recipe, task.plan
        self._cutter = Cutter(task.recipe, task.plan, task.fps, task.streams, latents, task.guides)
        self._dispatcher, self._courier, self._stepped = session.dispatcher, session.courier, stepped
        self._sparse_from = task.sparse_from if session.sparse else -1.0
        self._network: Callable[[Args], Tensor] | None = None
        self._latest_conds: dict[tuple[int, int], dict[str, Any]] = {}  # one entry: they are as large as the window
        self._patchers = [
            samplers.light_patcher(expert, _CPU, self._forward, PreparedTexts(session, expert.model))
            for expert in self._recipe.experts
        ]
        for patcher in self._patchers:
            patcher.pre_run()
        self._held: dict[int, HeldOpen] = {}  # by expert
        self._guiders: dict[tuple[int, int], WindowGuider] = {}  # by window and expert
        self._at_work: dict[int, Coroutine] = {}  # by window
        self._states = WindowStates(task.models, many=not task.plan.whole)

    def finish(self) -> None:
        for sampling in reversed(self._held.values()):
            sampling.finish()

    def close(self, complete: bool) -> None:
        """A job that is not `complete` will begin again, and must then find its patches as they were."""
        for guider in self._at_work.values():
            guider.close()
        for sampling in reversed(self._held.values()):
            sampling.close()
        if not complete:
            self._states.before.restore()

    def _forward(self, inputs: Args) -> Tensor:
        assert self._network
        return self._network(inputs)

    def sampler(self, block: int) -> Sampler:
        span, whole = self._plan.blocks[block], self._plan.whole
        seed = self._recipe.sampling.seed if whole else block_seed(self._recipe.sampling.seed, block)
        streams, masks = self._task.streams, self._cutter.masks(span)
        parts = streams.cut(self._recipe.parts, span)
        work = samplers.Block(
            noise=forms.nested(self._task.noise_at(span)),
            latents=forms.nested(parts),
            mask=masks and forms.nested(masks),
            packing=forms.Packing(streams, span, [part.shape for part in parts]),
            seed=seed,
            random_state=self._task.random_state if whole else torch.Generator().manual_seed(seed).get_state(),
            device=self._recipe.experts[0].model.patcher.load_device if whole else _CPU,
            stepped=lambda steps, estimate: self._stepped(block, steps, estimate),
        )
        return samplers.block_sampler(self._recipe, work)

    def settled(self, finished: Tensor, latents: range, at: Question | None) -> Tensor:
        model, parts = self._patchers[at.expert if at else -1].model, self._task.streams.parts(finished, latents)
        packing = forms.Packing(self._task.streams, latents, [part.shape for part in parts])
        model.latent_shapes = packing.shapes
        clean = model.process_latent_in(forms.flat(parts))
        if at is None:
            last = self._recipe.experts[-1].sigmas[-1]
            return packing.rows(model.model_sampling.noise_scaling(last, 0 * clean, clean))
        # A model that does not pin may still keep masked latents clean, but is then not told that they are.
        kind = type(model) if self._recipe.video.pins else comfy.model_base.BaseModel
        noise = forms.flat(self._task.noise_at(latents))
        return packing.rows(kind.scale_latent_inpaint(model, x=clean, sigma=at.sigma, noise=noise, latent_image=clean))

    def _process_conds(self, framing: Framing, expert: int) -> dict[str, Any]:
        recipe, model = self._recipe, self._patchers[expert].model
        sides = zip(("positive", "negative"), recipe.sides, strict=True)
        conds = {name: comfy.sampler_helpers.convert_cond(framing.conditioning(side)) for name, side in sides}
        for number, entry in enumerate(conds["positive"] + conds["negative"]):
            entry["uuid"] = uuid.UUID(int=number)  # patches know a prompt by it from step to step
        model.latent_shapes, mask = framing.shapes, framing.denoise_mask()
        seed, shapes = recipe.sampling.seed, framing.shapes
        return comfy.samplers.process_conds(model, framing.x, conds, _CPU, None, mask, seed, latent_shapes=shapes)

    def _conds(self, of: Pass, framing: Framing, question: Question) -> dict[str, Any]:
        if (key := (of.window, question.expert)) not in self._latest_conds:
            self._latest_conds = {key: self._process_conds(framing, question.expert)}
        return self._latest_conds[key]

    def _submit(self, of: Pass, question: Question, items: list[Item]) -> list[Pending[Outcome]]:
        keeps = (self._plan.windows[of.window].dropped, self._plan.lookahead(of.window - 1)) if of.keeps else None
        return self._dispatcher.submit(
            self._recipe.experts[question.expert].model.key,
            items,
            float(question.sigma[0]) <= self._sparse_from,
            f"window {of.window}, step {question.step + 1}",
            Caching(of.window, keeps, of.uses),
        )

    def launch(self, of: Pass, x: Tensor, question: Question) -> Flight:
        self._guiders.pop((of.window, question.expert - 1), None)
        wrapped = self._recipe.experts[question.expert].model.wrapped
        window, model = self._plan.windows[of.window], self._patchers[question.expert].model
        framing = Framing(self._task, self._cutter, window, x, question.sigma, model)
        return _Framed((self._through_guider if wrapped else self._directly)(of, framing, question), framing)

    def _items(self, of: Pass, model: Model, inputs: Args, *rest: Any) -> list[Item]:
        options = self._cutter.options(inputs["transformer_options"], self._plan.windows[of.window])
        return self._courier.items(model, inputs | {"transformer_options": options}, *rest)

    def _through_guider(self, of: Pass, framing: Framing, question: Question) -> Flight:
        expert, key = question.expert, (of.window, question.expert)
        model = self._recipe.experts[expert].model
        if expert not in self._held:
            with self._states.beginning(expert, model):
                self._held[expert] = HeldOpen(self._recipe, expert, self._task.first_window)
        if not (guider := self._guiders.pop(key, None)):
            self._states.enter(of.window, expert)
            with self._states.of(of.window):
                guider = WindowGuider(self._held[expert], of.window, framing.shapes)
        state: Callable[[], AbstractContextManager[None]] = functools.partial(self._states.of, of.window)
        calls = itertools.count()
        if self._plan.whole or of.call + 1 < self._task.calls:
            self._guiders[key] = guider
        elif of.window:
            state = self._states.leave(of.window).in_place

        def submit(call: Call) -> _Flight:
            place = (of.window, of.call, next(calls))
            if (logged := self._journal.output(*place)) is not None:
                return _Flight([], lambda: logged)
            self._states.check(model)
            requests = self._submit(of, question, self._items(of, model, call.inputs, call.inner, call.objects))

            def output() -> Any:
                found = joined(list(map(self._dispatcher.output, requests)), _CPU)
                if self._journal.output_bytes < self._log_limit:
                    self._journal.save_output(*place, found)
                return found

            return _Flight(requests, output)

        conds = self._conds(of, framing, question)
        predict = functools.partial(guider.predict, x=framing.x, question=question, conds=conds)
        chance = torch.Generator().manual_seed(block_seed(block_seed(self._recipe.sampling.seed, of.window), of.call))
        self._at_work[of.window] = Coroutine(predict, chance.get_state())
        flight = _GuidedFlight(self._at_work[of.window], submit, state)
        self.replayed += self._journal.has_pass(of.window, of.call) and flight.done
        return flight

    def _directly(self, of: Pass, framing: Framing, question: Question) -> Flight:
        """ComfyUI's own batching runs twice: now to collect its model calls, and later to be given their outputs."""
        model, stand_in = self._recipe.experts[question.expert].model, self._patchers[question.expert].model
        sides = zip(("positive", "negative"), question.branches, strict=True)
        conds = [self._conds(of, framing, question)[name] for name, wanted in sides if wanted]
        calls: list[Args] = []

        def evaluate(network: Callable[[Args], Tensor]) -> list[Tensor]:
            self._network = network
            try:
                options = {"transformer_options": question.options}
                return comfy.samplers.calc_cond_batch(stand_in, conds, framing.x, question.sigma, options)
            finally:
                self._network = None

        def record(inputs: Args) -> Any:
            calls.append(inputs)
            given, zero = inputs["x"], framing.x.new_zeros(())
            if isinstance(given, Tensor):
                return zero.expand(len(given), framing.x.shape[1], *given.shape[2:])
            parts = [zero.expand(part.shape) for part in given]
            return parts if len(parts) > 1 else parts[0]

        evaluate(record)
        groups = [self._items(of, model, call) for call in calls]
        requests = self._submit(of, question, [item for group in groups for item in group])
        counts = [len(group) for group in groups]

        def prediction() -> Tensor:
            outputs = map(self._dispatcher.output, requests)
            answers = (joined([next(outputs) for _ in range(count)], _CPU) for count in counts)
            return torch.stack(evaluate(lambda _: next(answers)))

        return _Flight(requests, prediction)
