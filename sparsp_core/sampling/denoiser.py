"""The block queue's denoiser: stock samplers for blocks, and stock conditioning for windows that run on the pool."""

import functools
import itertools
import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import comfy.model_base
import comfy.sampler_helpers
import comfy.samplers
import torch
from torch import Tensor

from sparsp_core import comfy_compat
from sparsp_core.blocks.checkpoint import LOG_LIMIT
from sparsp_core.blocks.noise import block_seed
from sparsp_core.blocks.queue import Flight
from sparsp_core.blocks.sampler import Coroutine, ModelQuery, Returned, Sampler
from sparsp_core.engine.dispatch import Caching, Dispatcher, Item, joined
from sparsp_core.engine.model import Model
from sparsp_core.engine.session import Session
from sparsp_core.models.adapter import Args
from sparsp_core.patches import rules
from sparsp_core.patches.windows import WindowStates
from sparsp_core.planner.schedule import Pass
from sparsp_core.pool.model_requests import CallMethod, Outcome
from sparsp_core.pool.pool import Pending
from sparsp_core.sampling import latents as forms
from sparsp_core.sampling import samplers
from sparsp_core.sampling.conditioning import Cutter
from sparsp_core.sampling.framing import Framing
from sparsp_core.sampling.guiders import NetworkCall, PausedSampling, WindowGuider
from sparsp_core.sampling.job import VideoJob
from sparsp_core.storage.journal import Journal


class PreparedTexts:
    """Runs the network's method that prepares a prompt's embedding on a worker, and caches the results."""

    def __init__(self, session: Session, model: Model) -> None:
        self._session, self._model = session, model
        self._known: list[tuple[Tensor, tuple[str, dict[str, Any]], Tensor]] = []

    def __call__(self, method: str, text: Tensor, **options: Any) -> Tensor:
        for given, given_options, prepared in self._known:
            if given_options == (method, options) and given.equal(text):
                return prepared
        request = CallMethod(self._model.key, method, (text,), options)
        (prepared,) = self._session.pool.call(self._session.layout.members[:1], request)
        self._known.append((text, (method, options), prepared.cpu()))
        return self._known[-1][2]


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
    """A pass in flight through a window's guider, which may call the network several times, or not at all."""

    def __init__(
        self,
        guider: Coroutine,
        submit: Callable[[NetworkCall], _Flight],
        state: Callable[[], AbstractContextManager[None]],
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
    """Gives the block queue its samplers, and runs its windows' passes on the pool.

    `spared` counts the passes that no worker made: those of windows that the mask keeps, and those that were made again
    from the journal alone, to give their patches their state.
    """

    def __init__(
        self,
        job: VideoJob,
        latents: Tensor,
        session: Session,
        journal: Journal,
        stepped: Callable[[int, int, Tensor | None], None],
    ) -> None:
        self._journal, self._log_limit, self.spared = journal, max(LOG_LIMIT * latents.nbytes, _LEAST_LOG), 0
        self._job, self._request, self._plan = job, job.request, job.plan
        self._cutter = Cutter(job.request, job.plan, job.fps, job.streams, latents, job.guides)
        self._dispatcher, self._patch_sync, self._stepped = session.dispatcher, session.patch_sync, stepped
        self._pool = session.pool
        self._sparse_from = job.sparse_from if session.plan.sparse else -1.0
        self._network: Callable[[Args], Tensor] | None = None
        self._latest_conds: dict[tuple[int, int], dict[str, Any]] = {}  # one entry: they are as large as the window
        self._patchers = [
            samplers.light_patcher(expert, _CPU, self._forward, PreparedTexts(session, expert.model))
            for expert in self._request.experts
        ]
        for patcher in self._patchers:
            patcher.pre_run()
        self._held: dict[int, PausedSampling] = {}  # by expert
        self._guiders: dict[tuple[int, int], WindowGuider] = {}  # by window and expert
        self._at_work: dict[int, Coroutine] = {}  # by window
        self._states = WindowStates([model.patches for model in job.request.models], many=not job.plan.whole)

    def finish(self) -> None:
        for sampling in reversed(self._held.values()):
            sampling.finish()

    def close(self, complete: bool) -> None:
        """Ends the guiders. Unless the job is `complete`, restores its patches' state, since it will begin again."""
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
        seed = self._request.sampling.seed if whole else block_seed(self._request.sampling.seed, block)
        streams, masks = self._job.streams, self._cutter.masks(span)
        parts = streams.cut(self._request.parts, span)
        work = samplers.BlockInputs(
            noise=comfy_compat.nested(self._job.noise_at(span)),
            latents=comfy_compat.nested(parts),
            mask=masks and comfy_compat.nested(masks),
            packing=forms.StreamPacking(streams, span, [part.shape for part in parts]),
            seed=seed,
            random_state=self._job.random_state if whole else torch.Generator().manual_seed(seed).get_state(),
            device=self._request.experts[0].model.patcher.load_device if whole else _CPU,
            stepped=lambda steps, estimate: self._stepped(block, steps, estimate),
            denoised=functools.partial(self._journal.attach_denoised, block) if self._request.denoised else None,
        )
        return samplers.block_sampler(self._request, work)

    def settled(self, finished: Tensor, latents: Sequence[int], at: ModelQuery | None) -> Tensor:
        model, parts = self._patchers[at.expert if at else -1].model, self._job.streams.parts(finished, latents)
        packing = forms.StreamPacking(self._job.streams, latents, [part.shape for part in parts])
        model.latent_shapes = packing.shapes
        clean = model.process_latent_in(forms.flat(parts))
        if at is None:
            last = self._request.experts[-1].sigmas[-1]
            return packing.rows(model.model_sampling.noise_scaling(last, 0 * clean, clean))
        # A model that does not pin may still keep masked latents clean, but is then not told that they are.
        kind = type(model) if self._request.video.pins else comfy.model_base.BaseModel
        noise = forms.flat(self._job.noise_at(latents))
        return packing.rows(kind.scale_latent_inpaint(model, x=clean, sigma=at.sigma, noise=noise, latent_image=clean))

    def _process_conds(self, framing: Framing, expert: int) -> dict[str, Any]:
        request, model = self._request, self._patchers[expert].model
        prompts = request.named_prompts.items()
        conds = {name: comfy.sampler_helpers.convert_cond(framing.conditioning(prompt)) for name, prompt in prompts}
        for number, entry in enumerate(itertools.chain(*conds.values())):
            entry["uuid"] = uuid.UUID(int=number)  # patches know a prompt by it from step to step
        model.latent_shapes, mask = framing.shapes, framing.denoise_mask()
        seed, shapes = request.sampling.seed, framing.shapes
        return comfy.samplers.process_conds(model, framing.x, conds, _CPU, None, mask, seed, latent_shapes=shapes)

    def _conds(self, of: Pass, framing: Framing, query: ModelQuery) -> dict[str, Any]:
        if (key := (of.window, query.expert)) not in self._latest_conds:
            self._latest_conds = {key: self._process_conds(framing, query.expert)}
        return self._latest_conds[key]

    def _submit(self, of: Pass, query: ModelQuery, items: list[Item]) -> list[Pending[Outcome]]:
        keeps = (self._plan.windows[of.window].dropped, self._plan.lookahead(of.window - 1)) if of.keeps else None
        return self._dispatcher.submit(
            self._request.experts[query.expert].model.key,
            items,
            float(query.sigma[0]) <= self._sparse_from,
            f"window {of.window}, step {query.step + 1}",
            Caching(of.window, keeps, of.uses),
        )

    def _kept(self, latents: Sequence[int], query: ModelQuery) -> Tensor:
        """Stands in for a prediction that the mask will replace. Guidance functions see it, so it is not zero."""
        streams = self._job.streams
        rows = streams.rows(streams.cut(self._request.parts, latents), latents).float().cpu()
        return self.settled(rows, latents, None).expand(sum(query.branches), *rows.shape)

    def launch(self, of: Pass, x: Tensor, query: ModelQuery) -> Flight:
        if of.window in self._job.kept_windows:
            self.spared += 1
            return _Flight([], lambda: self._kept(self._plan.windows[of.window].latents, query))
        self._guiders.pop((of.window, query.expert - 1), None)
        wrapped = self._request.experts[query.expert].model.patches.wrapped
        window, model = self._plan.windows[of.window], self._patchers[query.expert].model
        framing = Framing(self._job, self._cutter, window, x, query.sigma, model)
        return _Framed((self._through_guider if wrapped else self._directly)(of, framing, query), framing)

    def _items(self, of: Pass, model: Model, inputs: Args, *rest: Any) -> list[Item]:
        options = self._cutter.options(inputs["transformer_options"], self._plan.windows[of.window])
        return self._patch_sync.items(model, inputs | {"transformer_options": options}, *rest)

    def _with_state(self, of: Pass, query: ModelQuery, items: list[Item]) -> _Flight:
        """Runs a call to its end, since the network holds one window's state at a time.

        Its output is not logged, because a replay from the journal would not rebuild that state.
        """
        (request,) = self._submit(of, query, items)
        while not self._dispatcher.done([request]):
            self._pool.pump()
        self._patch_sync.after_call(self._request.experts[query.expert].model, request)
        return _Flight([], lambda: joined([self._dispatcher.output(request)], _CPU))

    def _through_guider(self, of: Pass, framing: Framing, query: ModelQuery) -> Flight:
        expert, key = query.expert, (of.window, query.expert)
        model = self._request.experts[expert].model
        if expert not in self._held:
            with self._states.beginning(expert, model.patches):
                self._held[expert] = PausedSampling(self._request, expert, self._job.first_window)
        if not (guider := self._guiders.pop(key, None)):
            self._states.enter(of.window, expert)
            with self._states.of(of.window):
                guider = WindowGuider(self._held[expert], of.window, framing.shapes, self._patch_sync)
        state: Callable[[], AbstractContextManager[None]] = functools.partial(self._states.of, of.window)
        calls = itertools.count()
        if self._plan.whole or of.call + 1 < self._job.calls:
            self._guiders[key] = guider
        elif of.window:
            state = self._states.leave(of.window).in_place

        def submit(call: NetworkCall) -> _Flight:
            place = (of.window, of.call, next(calls))
            if (logged := self._journal.output(*place)) is not None:
                return _Flight([], lambda: logged)
            items = self._items(of, model, call.inputs, call.inner, call.objects)
            if model.findings.serial:
                return self._with_state(of, query, items)
            self._states.check(model.patches)
            requests = self._submit(of, query, items)

            def output() -> Any:
                found = joined(list(map(self._dispatcher.output, requests)), _CPU)
                if self._journal.output_bytes < self._log_limit:
                    self._journal.save_output(*place, found)
                return found

            return _Flight(requests, output)

        conds = self._conds(of, framing, query)
        predict = functools.partial(guider.predict, x=framing.x, query=query, conds=conds)
        chance = torch.Generator().manual_seed(block_seed(block_seed(self._request.sampling.seed, of.window), of.call))
        self._at_work[of.window] = Coroutine(predict, chance.get_state())
        flight = _GuidedFlight(self._at_work[of.window], submit, state)
        if not model.findings.serial:
            self.spared += self._journal.has_pass(of.window, of.call) and flight.done
        elif flight.done:  # by now its wrapper has put the network's own forward back
            self._states.check(model.patches)
        return flight

    def _directly(self, of: Pass, framing: Framing, query: ModelQuery) -> Flight:
        """Launches a pass with no guider. ComfyUI's batching runs now to collect the calls, and later for outputs."""
        model, proxy = self._request.experts[query.expert].model, self._patchers[query.expert].model
        prompts = zip(("positive", "negative"), query.branches, strict=True)
        conds = [self._conds(of, framing, query)[name] for name, wanted in prompts if wanted]
        calls: list[Args] = []

        def evaluate(network: Callable[[Args], Tensor]) -> list[Tensor]:
            self._network = network
            try:
                options = {"transformer_options": query.options}
                return comfy.samplers.calc_cond_batch(proxy, conds, framing.x, query.sigma, options)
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
        if model.findings.serial:
            raise rules.unfit(
                model.patches.listed, "keeps state inside the network, with no wrapper that could reset it"
            )
        requests = self._submit(of, query, [item for group in groups for item in group])
        counts = [len(group) for group in groups]

        def prediction() -> Tensor:
            outputs = map(self._dispatcher.output, requests)
            answers = (joined([next(outputs) for _ in range(count)], _CPU) for count in counts)
            return torch.stack(evaluate(lambda _: next(answers)))

        return _Flight(requests, prediction)
