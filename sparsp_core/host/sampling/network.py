"""The network that a stock sampler calls under SparSP Model: it is on the pool, for as long as it can be."""

import dataclasses
from typing import Any

import torch

from sparsp_core import limits
from sparsp_core.attention.settings import Attention, AttentionSettings
from sparsp_core.attention.tiles import Grid
from sparsp_core.errors import WorkerError
from sparsp_core.host import mismatch
from sparsp_core.host.engine.engine import Engine
from sparsp_core.host.engine.order import Order
from sparsp_core.host.engine.session import Session
from sparsp_core.host.families.base import Args
from sparsp_core.host.mismatch import UnfitError
from sparsp_core.host.model import patches
from sparsp_core.host.model.model import Grain, Model, batch_of, joined
from sparsp_core.host.runner.requests import CallMethod
from sparsp_core.host.sampling import lanes, stock
from sparsp_core.host.sampling.hooks import Hooks
from sparsp_core.plan.memory import NoRoomError
from sparsp_core.plan.windows import whole_clip
from sparsp_core.plan.work import Work
from sparsp_core.pool.settings import PoolSettings


def _sparse_from(attention: Attention, sigmas: torch.Tensor, sampling: Any) -> float:
    if sigmas[0] >= 0.999 * sampling.sigma_max and sigmas[-1] == 0:
        return attention.sparse_from(sigmas[:-1].tolist())
    # This sampler has only a part of the schedule, so its steps cannot be counted.
    return float(sampling.percent_to_sigma(attention.dense_steps)) * (1 + 1e-5)


class Sampling:
    """What is known of a stock sampling, and the order for calls of a given size."""

    def __init__(
        self, models: list[Model], sigmas: torch.Tensor, pool: PoolSettings, attention: AttentionSettings
    ) -> None:
        self.models, self.model, patcher = models, models[0], models[0].patcher
        self._settings, self._steps = pool, max(1, len(sigmas) - 1)
        self._asked = attention
        self.attention, *_ = (model.attention(attention, 1) for model in models)
        self.left: Exception | None = None  # why the pool was left, if it was
        self._settled: dict[str, str] = {}
        self.sparse_from = _sparse_from(self.attention, sigmas, patcher.get_model_object("model_sampling"))

    def drop_adapter(self) -> None:
        for model in self.models:
            model.use_adapter("")
            self.attention = model.attention(self._asked, 1)

    def order(self, grid: Grid, jobs: int, prompt_tokens: int) -> Order:
        def work() -> Work:
            return Work(
                network=self.model.facts(prompt_tokens),
                plan=whole_clip(grid.latents),
                area=grid.area,
                jobs=(jobs,) * self._steps,
                switch=0 if len({model.key for model in self.models}) > 1 else None,
                sparsity=self.attention.sparsity(grid, self._steps),
            )

        return Order(
            settings=self._settings if self.model.adapter else dataclasses.replace(self._settings, stages=0),
            models=self.models,
            attention=self.attention,
            grid=grid,
            work=work,
            settle=lambda made: self._settled.setdefault("attention", made),
        )


class Network:
    """The network's calls, on the pool. A call that differs from what was planned for has the layout chosen again."""

    def __init__(self, sampling: Sampling, model: Model, running: Engine, grid: Grid, jobs: int) -> None:
        self._sampling, self._model, self._engine = sampling, model, running
        self._planned, self.called = (grid, jobs), False
        self._stand_in = model.stand_in(self._forward, self._call)
        self._stand_in.current_patcher = self._hooks = Hooks(model)

    def prepare(self, _: Any, patcher: Any, shape: torch.Size, conds: Any, *args: Any, **kwargs: Any) -> Any:
        """It takes the place of ComfyUI's loading, so the weights never reach the host's card."""
        self._on_host = stock.OnHost(self._model, shape, conds)
        return self._stand_in, conds, []

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """A method of the network that needs its weights, or that may."""
        if not self._sampling.left and method not in self._model.family.weighted_calls:
            part = f"the part of {self._model.name} that ComfyUI runs by itself ({method})"
            self._sampling.left = error = UnfitError(f"SparSP has no adapter for {part}", "")
            patches.remember(self._model.patcher, error)
            self._engine.give_back()
        if not self._sampling.left:
            request = CallMethod(self._model.key, method, args, kwargs)
            try:
                with mismatch.of_model(self._model.name):
                    replies = self._engine.run(lambda session: session.pool.call(session.layout.members[:1], request))
                    assert replies
                    return replies[0].to(args[0].device)
            except UnfitError as unfit:
                self._sampling.left = unfit
            self._engine.give_back()
        return self._on_host.call(None, method, *args, **kwargs)

    def _forward(self, inputs: Args, inner: bool = False) -> Any:
        if not self._sampling.left:
            try:
                with mismatch.of_model(self._model.name):
                    return self._on_fitting_pool(inputs, inner)
            except UnfitError as error:
                self._sampling.left = error
            except NoRoomError as error:
                if self._model.adapter and not self._hooks.variants:
                    raise
                self._sampling.left = error
            except WorkerError as error:  # a patch may have broken the worker in a way that it could not report
                parcel = patches.divide(self._model.patcher, inputs["transformer_options"], self._model.finder.find())[
                    1
                ]
                if self._model.adapter and not parcel:
                    raise
                self._sampling.left = error
            self._engine.give_back()
        vars(self._stand_in).pop("memory_required", None)  # so that ComfyUI batches by its card's room again
        return self._on_host.call(self._hooks.current, "_forward" if inner else "__call__", **inputs)

    def _on_fitting_pool(self, inputs: Args, inner: bool) -> Any:
        try:
            return self._on_pool(inputs, inner)
        except patches.AdapterError:
            if batch_of(inputs) == 1 or self._hooks.variants:
                raise
        self._sampling.drop_adapter()
        self._engine.give_back()
        self.called = False
        return self._on_pool(inputs, inner)

    def _on_pool(self, inputs: Args, inner: bool) -> Any:
        if "transformer_options" not in inputs:
            raise self._model.no_adapter("its network is called in an unusual way")
        earlier = set(self._hooks.variants.values())
        model, sampling = self._hooks.model(), self._sampling
        if new := model not in sampling.models:
            outdated = earlier - set(self._hooks.variants.values())
            sampling.models = [*(kept for kept in sampling.models if kept not in outdated), model]
        size = (model.grid(inputs), batch_of(inputs))
        limits.at_most("The number of tokens in a window", size[0].tokens, limits.WINDOW_TOKENS, "Use a smaller size.")
        if new or size[1] > self._planned[1] or (size != self._planned and not self.called):
            self._planned, prompt_tokens = size, inputs["context"].shape[1] if model.adapter else 0
            self._engine.change(sampling.order(*size, prompt_tokens))
        self.called = True
        sigma = float(inputs["transformer_options"]["sigmas"][0])

        def on(session: Session) -> Any:
            def outputs(grain: Grain) -> list[Any]:
                sparse = session.sparse and sigma <= sampling.sparse_from
                items = session.courier.items(model, inputs, inner, grain=grain)
                requests = session.dispatcher.submit(model.key, items, sparse, f"sigma {sigma:.3f}")
                while not session.dispatcher.done(requests):
                    session.pool.pump()
                return list(map(session.dispatcher.output, requests))

            if not model.adapter:
                return lanes.call(model, inputs, outputs)
            return joined(outputs("item"), inputs["context"].device)

        return self._engine.run(on)
