"""Stock guiders for the windows of a model whose patches stand around its calls, as step caches do.

The wrappers around the sampling run once for each expert. Inside them each window has a guider of its own, with its own
copy of the patches, which takes the window from its latents to a guided prediction.
"""

import contextlib
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from sparsp_core import comfy_compat
from sparsp_core.blocks.sampler import Coroutine, ModelQuery, Returned
from sparsp_core.engine.patch_sync import PatchSync
from sparsp_core.errors import InputError
from sparsp_core.models.adapter import Args
from sparsp_core.patches import rules
from sparsp_core.sampling import from_guider, samplers
from sparsp_core.sampling import latents as forms
from sparsp_core.sampling.latents import streams_of
from sparsp_core.sampling.request import VideoRequest

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class NetworkCall:
    """A call of the network. `objects` are the window's object patches."""

    inputs: Args
    inner: bool
    objects: dict[str, Any]


def _same(got: Any, given: Tensor) -> bool:
    return isinstance(got, Tensor) and torch.equal(got.cpu(), given)


class PausedSampling:
    """An expert's stock sampling, paused where its sampler would begin. This object is the proxy for that sampler.

    It refuses a wrapper that changes what goes into the sampling or comes out of it, since the blocks would not follow.
    """

    def __init__(self, request: VideoRequest, index: int, shapes: Sequence[torch.Size]) -> None:
        self.request, self.expert = request, request.experts[index]
        self.first_step = request.first_step(index)
        source, patcher = self.expert.model.patcher, samplers.light_patcher(self.expert, _CPU)
        patches = (source.model_options, rules.wrappers(source), rules.step_callbacks(source), source.object_patches)
        asked = self.expert.guider and samplers.guider(source, {}, 1, self.expert.guider)
        (patcher.model_options, patcher.wrappers, patcher.callbacks, self._objects), asked = samplers.own_copy(
            (patches, asked)
        )
        patcher.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, rules.KEY, samplers.skip_loading)
        patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, rules.KEY, self._innermost)
        self.guider = samplers.guider(patcher, request.named_prompts, self.expert.cfg, asked)
        self.shapes, blank = shapes, forms.flat([torch.empty(shape) for shape in shapes])
        random_qkv = torch.randn(2, *blank.shape, generator=torch.Generator().manual_seed(0))
        self._given = (*random_qkv, self.expert.sigmas.cpu())
        self._result: Tensor | None = None
        self._coroutine = Coroutine(self._run, torch.get_rng_state())
        if isinstance(self._coroutine.send(), Returned):
            self._refuse()
        self._unused = samplers.own_copy(self._patches)

    @property
    def _patches(self) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        return self._options, self._objects, from_guider.own_state(self.guider)

    def _refuse(self) -> None:
        rules.refuse_sampling_wrapper(self.expert.model.patcher, self.expert.model.socket)
        if self.expert.guider:
            name = type(self.guider).__name__
            raise InputError(f"guider is a {name}, which changes the sampling's inputs or result, as no window can.")

    def _run(self, pause: Callable[[None], None]) -> Tensor:
        self._pause = pause
        noise, latents, sigmas = (tensor.clone() for tensor in self._given)
        given = [comfy_compat.nested(forms.apart(each, self.shapes)) for each in (noise, latents)]
        result = self.guider.sample(*given, self, sigmas, None, lambda *_: None, True, self.request.sampling.seed)
        return forms.flat(streams_of(result))

    def _innermost(
        self, executor: Any, noise: Any, latents: Any, sampler: Any, sigmas: Any, mask: Any, *rest: Any, **more: Any
    ) -> Tensor:
        before, now = (
            [{key: id(value) for key, value in entry.items()} for prompt in conds.values() for entry in prompt]
            for conds in (self.guider.original_conds, self.guider.conds)
        )
        same = all(map(_same, (noise, latents, sigmas), self._given))
        if not same or before != now or sampler is not self or mask is not None:
            self._refuse()
        self._result = executor(noise, latents, sampler, sigmas, mask, *rest, **more)
        return self._result.clone()

    def sample(self, _: Any, sigmas: Tensor, extra: Args, callback: Any, noise: Tensor, *__: Any) -> Tensor:
        self._options, self.callback = extra["model_options"], callback
        self._options.pop("to_load_options", None)
        for kind in (WrappersMP.OUTER_SAMPLE, WrappersMP.PREPARE_SAMPLING):  # no window needs a copy of these
            del self._options["transformer_options"]["wrappers"][kind]
        self._pause(None)
        return noise

    def patches_for(self, window: int) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """A window's model options, object patches and guider's attributes. The wrappers see the first window's."""
        return samplers.own_copy(self._unused) if window else self._patches

    def finish(self) -> None:
        """Let the wrappers run to their end."""
        event = self._coroutine.send()
        if not (isinstance(event, Returned) and self._result is not None and _same(event.value, self._result)):
            self._refuse()

    def close(self) -> None:
        self._coroutine.close()


def _state_for(guider: Any, sampling: PausedSampling, shapes: Sequence[torch.Size]) -> dict[str, Any]:
    """The attributes that a guider has once it has begun to sample these shapes, such as where the sound begins."""
    state: dict[str, Any] = {}

    def sample(begun: Any, sigmas: Tensor, extra: Args, callback: Any, noise: Tensor, *_: Any) -> Tensor:
        state.update(from_guider.own_state(begun))
        return noise

    patcher, request = samplers.light_patcher(sampling.expert, _CPU), sampling.request
    patcher.model_options = {"transformer_options": {}}
    blank = comfy_compat.nested([torch.zeros(shape) for shape in shapes])
    samplers.guider(patcher, request.named_prompts, 1, guider).sample(
        blank, blank, SimpleNamespace(sample=sample), sampling.expert.sigmas, None, None, True, request.sampling.seed
    )
    return state


class WindowGuider:
    """A stock guider for one window, with that window's own copy of the patches."""

    def __init__(
        self, sampling: PausedSampling, window: int, shapes: Sequence[torch.Size], patch_sync: PatchSync
    ) -> None:
        self._patch_sync = patch_sync
        self._sampling, self._shown = sampling, window == 0 and list(shapes) == list(sampling.shapes)
        self._options, self._objects, state = sampling.patches_for(window)
        patcher = samplers.light_patcher(sampling.expert, _CPU, self._forward, self._call)
        patcher.callbacks = self._options["transformer_options"]["callbacks"]
        patcher.model.latent_shapes = shapes
        patcher.pre_run()
        self._guider = copy.copy(sampling.guider)
        vars(self._guider).update(state)
        if sampling.expert.guider and list(shapes) != list(sampling.shapes):
            vars(self._guider).update(_state_for(self._guider, sampling, shapes))
        self._guider.model_patcher, self._guider.inner_model = patcher, patcher.model
        self._options["sampler_post_cfg_function"] = [*self._options.get("sampler_post_cfg_function", ()), self._note]
        self._always_both = bool(self._options.get("disable_cfg1_optimization"))
        self._unguided: Tensor | None = None  # it stays as it was when a cache answers for the whole guider

    def _note(self, args: Args) -> Tensor:
        self._unguided = args["uncond_denoised"]
        return args["denoised"]

    def _forward(self, inputs: Args, inner: bool = False) -> Any:
        return self._ask(NetworkCall(inputs, inner, self._objects))

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        model = self._sampling.expert.model
        if not model.runs_apart(name):
            raise rules.unfit(rules.around_calls(model.patcher), f"runs the network's {name} by itself")
        return self._patch_sync.call(model, name, args, kwargs, self._objects)

    def predict(self, ask: Callable[[NetworkCall], Any], x: Tensor, query: ModelQuery, conds: dict[str, Any]) -> Tensor:
        """Returns the guided prediction, stacked with the negative branch's if the query has two branches."""
        sampling, self._ask, self._guider.conds = self._sampling, ask, conds
        self._options["disable_cfg1_optimization"] = query.branches[1] or self._always_both
        try:
            guided = self._guider(x, query.sigma, model_options=self._options, seed=sampling.request.sampling.seed)
        finally:
            self._guider.conds = None
        if self._shown:
            sampling.callback(query.step - sampling.first_step, guided, x, len(sampling.expert.sigmas) - 1)
        return torch.stack([guided, guided if self._unguided is None else self._unguided][: sum(query.branches)])


def dry_run(request: VideoRequest, index: int, shapes: Sequence[torch.Size]) -> None:
    with contextlib.closing(PausedSampling(request, index, shapes)) as sampling:
        sampling.finish()
