"""The network that a stock sampler calls under SparSP Model: on the pool for as long as it can be, then as stock."""

import dataclasses
import functools
import operator
from typing import Any

import comfy.model_management as memory
import comfy.sampler_helpers
import torch

from sparsp_core import limits
from sparsp_core.attention.settings import Attention
from sparsp_core.attention.tiles import Grid
from sparsp_core.engine.dispatch import Grain, batch_of, joined
from sparsp_core.engine.engine import ReplanError
from sparsp_core.engine.model import Model
from sparsp_core.engine.proxy import proxy_model
from sparsp_core.engine.request import SampleRequest, Workload
from sparsp_core.engine.sample_engine import SampleEngine
from sparsp_core.engine.session import Session
from sparsp_core.errors import InputError, WorkerError
from sparsp_core.models import mismatch
from sparsp_core.models.adapter import Args
from sparsp_core.models.mismatch import UnfitError
from sparsp_core.patches import network_state, rules
from sparsp_core.planner.memory import NoRoomError
from sparsp_core.planner.windows import whole_clip
from sparsp_core.planner.work import Work
from sparsp_core.pool.settings import PoolSettings
from sparsp_core.sampling.pooled import without_adapter
from sparsp_core.sampling.pooled.hooks import Hooks


def note(error: Exception) -> str:
    begin = "This ran on one card, as it would without SparSP."
    if isinstance(error, UnfitError):
        return f"{begin} {error.reason}. {error.fix}".strip()
    return f"{begin} {error}" if isinstance(error, InputError) else f"{begin} With its patches: {error}"


class OnHost:
    """The real network on ComfyUI's card, which can take over in mid-sampling, as the workers keep no state."""

    def __init__(self, model: Model, shape: torch.Size, conds: dict[str, Any]) -> None:
        self._model, self._shape, self._conds = model, shape, conds
        self._loaded = False

    def call(self, hooks: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        patcher = self._model.patcher
        if not self._loaded or not any(loaded is patcher for loaded in memory.loaded_models(only_currently_used=True)):
            needed, least = comfy.sampler_helpers.estimate_memory(patcher, self._shape, self._conds)
            memory.load_models_gpu([patcher], memory_required=needed, minimum_memory_required=least)
            network_state.return_to_card(self._model.network, patcher.load_device)
            self._loaded = True
        patcher.apply_hooks(hooks)
        return operator.attrgetter(method)(patcher.model.diffusion_model)(*args, **kwargs)


def _sparse_from(attention: Attention, sigmas: torch.Tensor, sampling: Any) -> float:
    if sigmas[0] >= 0.999 * sampling.sigma_max and sigmas[-1] == 0:
        return attention.sparse_from(sigmas[:-1].tolist())
    # This sampler has only a part of the schedule, so its steps cannot be counted.
    return float(sampling.percent_to_sigma(attention.dense_steps)) * (1 + 1e-5)


@dataclasses.dataclass(frozen=True)
class CallSize:
    """The tokens of ComfyUI's call of the network, its batch, and its prompt's tokens."""

    grid: Grid
    batch: int
    prompt_tokens: int = dataclasses.field(compare=False)


class PooledSampling:
    """One sampling by a stock sampler. Hooks add to its `models`, and `left` is why it left the pool, if it did."""

    def __init__(self, models: list[Model], sigmas: torch.Tensor, pool: PoolSettings) -> None:
        self.models, self._pool, self._steps = models, pool, max(1, len(sigmas) - 1)
        self.left: Exception | None = None
        model_sampling = models[0].patcher.get_model_object("model_sampling")
        self.sparse_from = _sparse_from(models[0].attention(1), sigmas, model_sampling)

    def request(self, size: CallSize) -> tuple[SampleRequest, Workload]:
        """What to ask of the engine for calls of this size."""
        first, grid = self.models[0], size.grid
        pool = self._pool if first.adapter_name else dataclasses.replace(self._pool, stages=0)
        request = SampleRequest(models=tuple(self.models), pool=pool, attention=first.attention(1))
        work = Work(
            network=first.facts(size.prompt_tokens),
            plan=whole_clip(grid.latents),
            area=grid.area,
            model_calls=(size.batch,) * self._steps,
            switch=0 if len({model.key for model in self.models}) > 1 else None,
            sparsity=request.attention.sparsity(grid, self._steps),
        )
        return request, Workload(work=work, grid=grid)


class PooledNetwork:
    """Runs a network's calls on the pool. A call that differs from what was planned has the layout chosen again."""

    def __init__(self, sampling: PooledSampling, model: Model, engine: SampleEngine, planned: CallSize) -> None:
        self._sampling, self._model, self._engine = sampling, model, engine
        self._planned, self._called = planned, False
        self._proxy = proxy_model(model, self._forward, self._call)
        self._proxy.current_patcher = self._hooks = Hooks(model)

    def prepare(self, _: Any, patcher: Any, shape: torch.Size, conds: Any, *args: Any, **kwargs: Any) -> Any:
        """A wrapper that takes the place of ComfyUI's model loading, so the weights never reach the host's card."""
        self._on_host = OnHost(self._model, shape, conds)
        return self._proxy, conds, []

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Runs a method or a module of the network that needs weights, or may, on a worker or else on the host."""
        if not self._sampling.left and not self._model.runs_apart(method):
            part = f"the part of {self._model.name} that ComfyUI runs by itself ({method})"
            self._sampling.left = error = UnfitError(f"SparSP has no adapter for {part}", "")
            rules.remember(self._model.patcher, error)
            self._engine.give_back()
        if not self._sampling.left:
            try:
                with mismatch.of_model(self._model.name):
                    model = self._hooks.model()
                    return self._engine.sample(lambda session: session.patch_sync.call(model, method, args, kwargs))
            except UnfitError as unfit:
                self._sampling.left = unfit
            self._engine.give_back()
        return self._on_host.call(self._hooks.current, method, *args, **kwargs)

    def _forward(self, inputs: Args, inner: bool = False) -> Any:
        if not self._sampling.left:
            try:
                with mismatch.of_model(self._model.name):
                    return self._on_pool(inputs, inner)
            except UnfitError as error:
                self._sampling.left = error
            except NoRoomError as error:
                if self._model.adapter_name and not self._hooks.variants:
                    raise
                self._sampling.left = error
            except WorkerError as error:  # a patch may have broken the worker in a way that it could not report
                patch_set = rules.divide(
                    self._model.patcher, inputs["transformer_options"], self._model.patches.finder.find()
                )[1]
                if self._model.adapter_name and not patch_set:
                    raise
                self._sampling.left = error
            self._engine.give_back()
        vars(self._proxy).pop("memory_required", None)  # so that ComfyUI batches by its card's room again
        return self._on_host.call(self._hooks.current, "_forward" if inner else "__call__", **inputs)

    def _plan_for(self, model: Model, inputs: Args, anew: bool) -> None:
        size = CallSize(model.grid(inputs), batch_of(inputs), inputs["context"].shape[1] if model.adapter_name else 0)
        limits.at_most(
            "The number of tokens in a window", size.grid.tokens, limits.WINDOW_TOKENS, "Use a smaller size."
        )
        if anew or size.batch > self._planned.batch or (size != self._planned and not self._called):
            self._planned = size
            self._engine.change(*self._sampling.request(size))
        self._called = True

    def _on_pool(self, inputs: Args, inner: bool) -> Any:
        if "transformer_options" not in inputs:
            raise self._model.no_adapter("its network is called in an unusual way")
        earlier = set(self._hooks.variants.values())
        model, sampling = self._hooks.model(), self._sampling
        if new := model not in sampling.models:
            outdated = earlier - set(self._hooks.variants.values())
            sampling.models = [*(kept for kept in sampling.models if kept not in outdated), model]
        self._plan_for(model, inputs, new)
        return self._engine.sample(functools.partial(self._in_session, model, inputs, inner))

    def _in_session(self, model: Model, inputs: Args, inner: bool, session: Session) -> Any:
        sigma = float(inputs["transformer_options"]["sigmas"][0])

        def outputs(grain: Grain) -> list[Any]:
            sparse = session.plan.sparse and sigma <= self._sampling.sparse_from
            items = session.patch_sync.items(model, inputs, inner, grain=grain)
            requests = session.dispatcher.submit(model.key, items, sparse, f"sigma {sigma:.3f}")
            while not session.dispatcher.done(requests):
                session.pool.pump()
            session.patch_sync.after_call(model, requests[0])
            return list(map(session.dispatcher.output, requests))

        if not model.adapter_name:
            return without_adapter.call(model, inputs, outputs)
        try:
            return joined(outputs("item"), inputs["context"].device)
        except rules.AdapterError:
            if batch_of(inputs) == 1 or self._hooks.variants:
                raise
        for each in self._sampling.models:
            each.use_adapter("")
        self._plan_for(model, inputs, anew=True)
        raise ReplanError
