"""Answers `Validate`: whether a model's patches, or its adapter, give the same when a call is divided."""

import dataclasses

from sparsp_core.patches import validate
from sparsp_core.pool.model_requests import Problem, RunsLayers, StateError, Validate
from sparsp_core.transport.link import Link
from sparsp_core.weights.prefetch import Prefetcher
from sparsp_core.worker.applied_patches import AppliedPatches
from sparsp_core.worker.stage import AroundError, Stage
from sparsp_core.worker.validation import forward
from sparsp_core.worker.validation.layers import AROUND, LayerValidation


def patch_problem(error: Exception) -> Problem:
    """Returns the problem for an exception that was raised while patches were in place."""
    if isinstance(error, StateError):
        return Problem("unfit", str(error))
    return AROUND if isinstance(error, AroundError) else validate.failure("whole", error)


def of_adapter(stage: Stage, request: Validate, link: Link, prefetcher: Prefetcher) -> list[Problem]:
    """Validate an adapter on a model, or a ComfyUI, that it was not written for.

    An adapter takes it that the forward hands the same arguments to every layer, does nothing between them, and that a
    layer brings tokens together only in self-attention. A forward that fails may only have had bad inputs, so that is
    a kind of problem apart.
    """
    try:
        problem = forward.way_through_layers(stage, request.joint, None, request.patching.inner)
        return [problem] if problem else LayerValidation(stage, None, request, link, prefetcher).run()
    except Exception as error:
        cause = f"failed with SparSP's adapter ({type(error).__name__})"
        return [dataclasses.replace(validate.failure("failed", error), cause=cause)]


def of_patches(
    stage: Stage, patches: AppliedPatches, request: Validate, link: Link, prefetcher: Prefetcher
) -> tuple[list[Problem], set[str]]:
    """Validate a version of the patches. Returns the problems, and the traces that hold at the real size."""
    try:
        with patches.applied(compiled=False):
            if request.outside and (problem := forward.of_patches(stage, patches, request)):
                return [problem], set()
            layers = LayerValidation(stage, patches, request, link, prefetcher)
            return layers.run(), layers.proven
    except Exception as error:
        return [patch_problem(error)], set()


def runs_layers(stage: Stage, patches: AppliedPatches, request: RunsLayers) -> bool | Problem:
    try:
        with patches.applied(compiled=False) as patch_set:
            dry = forward.DryForward(stage, request.inputs, patch_set, request.patching.inner)
    except Exception as error:
        return patch_problem(error)
    return bool(dry.entered) or (dry.problem if dry.problem == forward.BETWEEN else False)
