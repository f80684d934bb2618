"""Stock guiders for the windows of a model whose patches stand around its calls, as step caches do.

The wrappers around the sampling run once for each expert. Inside them each window has a guider of its own, with its own
copy of the patches, which takes the window from its latents to a guided prediction.
"""

import contextlib
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from sparsp_core.denoise.coroutine import Coroutine, Returned
from sparsp_core.denoise.sampler import Question
from sparsp_core.host.families.base import Args
from sparsp_core.host.model import patches
from sparsp_core.host.sampling import forms, samplers
from sparsp_core.host.sampling.latents import streams_of
from sparsp_core.host.sampling.recipe import Recipe

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Call:
    """A call of the network. `objects` are the window's object patches."""

    inputs: Args
    inner: bool
    objects: dict[str, Any]


def _same(got: Any, given: Tensor) -> bool:
    return isinstance(got, Tensor) and torch.equal(got.cpu(), given)


class HeldOpen:
    """An expert's sampling, paused where its sampler would begin. It stands in for that sampler.

    It refuses a wrapper that changes what goes into the sampling or comes out of it, since the blocks would not follow.
    """

    def __init__(self, recipe: Recipe, index: int, shapes: Sequence[torch.Size]) -> None:
        self.recipe, self.expert = recipe, recipe.experts[index]
        self.first_step = recipe.first_step(index)
        source, patcher = self.expert.model.patcher, samplers.light_patcher(self.expert, _CPU)
        patcher.model_options, patcher.wrappers, patcher.callbacks, self._objects = samplers.own_copy(
            (source.model_options, patches.wrappers(source), patches.step_callbacks(source), source.object_patches)
        )
        patcher.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, patches.KEY, samplers.skip_loading)
        patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, patches.KEY, self._innermost)
        self.guider = samplers.guider(patcher, recipe, self.expert.cfg)
        self.shapes, blank = shapes, forms.flat([torch.empty(shape) for shape in shapes])
        made_up = torch.randn(2, *blank.shape, generator=torch.Generator().manual_seed(0))
        self._given = (*made_up, self.expert.sigmas.cpu())
        self._result: Tensor | None = None
        self._coroutine = Coroutine(self._run, torch.get_rng_state())
        if isinstance(self._coroutine.send(), Returned):
            self._refuse()
        self._unused = samplers.own_copy((self._options, self._objects))

    def _refuse(self) -> None:
        patches.refuse_sampling_wrapper(self.expert.model.patcher, self.expert.model.socket)

    def _run(self, pause: Callable[[None], None]) -> Tensor:
        self._pause = pause
        noise, latents, sigmas = (tensor.clone() for tensor in self._given)
        given = [forms.nested(forms.apart(each, self.shapes)) for each in (noise, latents)]
        result = self.guider.sample(*given, self, sigmas, None, lambda *_: None, True, self.recipe.sampling.seed)
        return forms.flat(streams_of(result))

    def _innermost(
        self, executor: Any, noise: Any, latents: Any, sampler: Any, sigmas: Any, mask: Any, *rest: Any, **more: Any
    ) -> Tensor:
        before, now = (
            [{key: id(value) for key, value in entry.items()} for side in conds.values() for entry in side]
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

    def patches_for(self, window: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Model options and object patches. The first window has those that the wrappers around the sampling see."""
        return samplers.own_copy(self._unused) if window else (self._options, self._objects)

    def finish(self) -> None:
        """Let the wrappers run to their end."""
        event = self._coroutine.send()
        if not (isinstance(event, Returned) and self._result is not None and _same(event.value, self._result)):
            self._refuse()

    def close(self) -> None:
        self._coroutine.close()


class WindowGuider:
    def __init__(self, sampling: HeldOpen, window: int, shapes: Sequence[torch.Size]) -> None:
        self._sampling, self._shown = sampling, window == 0 and list(shapes) == list(sampling.shapes)
        self._options, self._objects = sampling.patches_for(window)
        patcher = samplers.light_patcher(sampling.expert, _CPU, self._forward)
        patcher.callbacks = self._options["transformer_options"]["callbacks"]
        patcher.model.latent_shapes = shapes
        patcher.pre_run()
        self._guider = copy.copy(sampling.guider)
        self._guider.model_patcher, self._guider.inner_model = patcher, patcher.model
        self._options["sampler_post_cfg_function"] = [*self._options.get("sampler_post_cfg_function", ()), self._note]
        self._unguided: Tensor | None = None  # it stays as it was when a cache answers for the whole guider

    def _note(self, args: Args) -> Tensor:
        self._unguided = args["uncond_denoised"]
        return args["denoised"]

    def _forward(self, inputs: Args, inner: bool = False) -> Any:
        return self._ask(Call(inputs, inner, self._objects))

    def predict(self, ask: Callable[[Call], Any], x: Tensor, question: Question, conds: dict[str, Any]) -> Tensor:
        """The guided prediction, stacked with the negative branch's if the question has two branches."""
        sampling, self._ask, self._guider.conds = self._sampling, ask, conds
        self._options["disable_cfg1_optimization"] = question.branches[1]
        try:
            guided = self._guider(x, question.sigma, model_options=self._options, seed=sampling.recipe.sampling.seed)
        finally:
            self._guider.conds = None
        if self._shown:
            sampling.callback(question.step - sampling.first_step, guided, x, len(sampling.expert.sigmas) - 1)
        return torch.stack([guided, guided if self._unguided is None else self._unguided][: sum(question.branches)])


def rehearse(recipe: Recipe, index: int, shapes: Sequence[torch.Size]) -> None:
    with contextlib.closing(HeldOpen(recipe, index, shapes)) as sampling:
        sampling.finish()
