"""Sorts the patches on a MODEL and its conditioning: what stays on the host, what workers get, and what is unfit."""

import re
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sparsp_core.errors import InputError
from sparsp_core.models import registry
from sparsp_core.models.adapter import OVERRIDE
from sparsp_core.models.mismatch import NEWER, UnfitError
from sparsp_core.models.wan import talk
from sparsp_core.models.wan.pose_cache import CACHE
from sparsp_core.patches import kernels, titles
from sparsp_core.patches.find import Found
from sparsp_core.patches.patch_set import PatchSet
from sparsp_core.pool.model_requests import Problem
from sparsp_core.transport.values import is_plain, leaves

KEY = "sparsp"
COMPILE = "torch.compile"
GUIDANCE = ("sampler_cfg_function", "sampler_pre_cfg_function", "sampler_post_cfg_function")
_NETWORK = "diffusion_model."
_BLOCK_OPTIONS = (
    *GUIDANCE,
    "transformer_options",
    "disable_cfg1_optimization",
    "denoise_mask_function",
    "torch_compile_kwargs",
)
_STEP_CALLBACK = "on_prepare_state"
_HOST_CALLBACKS = ("on_clone", "on_detach_after", "on_pre_run", "on_cleanup", _STEP_CALLBACK)
_HOST_SIDE = ("wrappers", "callbacks", "prefetch_dynamic_vbars", "easycache", CACHE)
_FOR_PATCHES = ("uuids", "context_window")  # the networks themselves read neither
_USE_MODEL_NODE = "Remove the node that adds it, or use SparSP Model with a stock sampler."
_COSTS = {
    "whole": "so each model call stays on one card for each layer, and only branches and blocks run side by side",
    "together": "so they cannot each have a card of their own",
}


class AdapterError(UnfitError):
    """Validation has shown that a model's adapter does not fit it."""


def unfit(patches: Any, cause: str, *fix: str) -> UnfitError:
    return UnfitError(f"{titles.titled(leaves(patches)) or COMPILE} {cause}", *fix)


@dataclass
class Findings:
    """What validation has shown of a MODEL's patches. It is kept for as long as that MODEL is."""

    whole: bool = False
    together: bool = False
    stateful: bool = False  # a step cache keeps state in the network
    observed: bool | None = None  # whether a patch on the last layer stays on the host, once one has failed on a worker
    observer_tried: bool = False
    pickled: bool = False  # some travel as code, which only the same Python can run
    unfit: tuple[str, str] | None = None
    guidance_calls_model: bool = False
    tried: set[Hashable] = field(default_factory=set)  # the calls whose patches have passed
    proven: dict[Hashable, set[str]] = field(default_factory=dict)  # the traces that hold, by the real size
    notes: list[str] = field(default_factory=list)
    grains: dict[tuple[bool, int], Any] = field(default_factory=dict)  # how finely calls are cut, with no adapter

    @property
    def serial(self) -> bool:
        """Whether calls must be whole, and each end before the next, since a patch takes something from each."""
        return self.stateful or bool(self.observed)

    def note(self, text: str) -> None:
        self.notes += [] if text in self.notes else [text]

    @property
    def one_batch(self) -> bool:
        """Whether the branches of guidance must share a model call."""
        return self.together or self.serial

    def keep_tokens_together(self, who: str, cause: str) -> None:
        self.whole = True
        self.note(f"{who} {cause}, {_COSTS['whole']}. {NEWER}")

    def learn(self, problem: Problem, patches: list[Any]) -> None:
        if problem.kind == "sparse":
            raise InputError(
                f"{titles.titled(patches)} {problem.cause}, and so does SparSP Attention. "
                "Keep one of the two: bypass that node, or disconnect SparSP Attention."
            )
        if problem.kind == "unfit" or getattr(self, problem.kind):
            error = unfit(patches, problem.cause)
            self.unfit = error.reason, error.fix
            raise error
        setattr(self, problem.kind, True)
        who = titles.titled(patches) or COMPILE
        self.notes.append(f"{who} {problem.cause}, {_COSTS[problem.kind]}. Bypass it for the pool's full speed.")


_findings: "weakref.WeakKeyDictionary[Any, Findings]" = weakref.WeakKeyDictionary()


def findings_of(patcher: Any) -> Findings:
    findings = _findings.setdefault(patcher, Findings())
    if findings.unfit:
        raise UnfitError(*findings.unfit)
    return findings


def remember(patcher: Any, error: UnfitError) -> None:
    """Marks a MODEL as unfit, so that its later runs do not try the pool again."""
    _findings.setdefault(patcher, Findings()).unfit = error.reason, error.fix


def divide(
    patcher: Any, options: Mapping[str, Any], found: Found, objects: Mapping[str, Any] | None = None
) -> tuple[dict[str, Any], PatchSet]:
    """Splits a model call's transformer options into plain data and a patch set for the workers.

    `objects` take the place of the MODEL's object patches.
    """
    options = registry.split_controlnets(options)[0]
    for kind, listed in options.get("patches", {}).items():
        if listed and not kind.startswith("attn"):  # these get the whole sequence, which no worker has between layers
            raise unfit(listed, f"works between the network's layers ({kind})")
    kept = {key: value for key, value in options.items() if key not in (*_HOST_SIDE, *_FOR_PATCHES)}
    compiled = patcher.wrappers.get("apply_model", {}).get(COMPILE)
    patch_set = PatchSet(
        hooks=list(found.hooks),
        variables=list(found.variables),
        objects=found.attributes
        | {
            path.removeprefix(_NETWORK): patch
            for path, patch in (objects or patcher.object_patches).items()
            if path.startswith(_NETWORK) and not kernels.is_one(patch)
        },
        kernels={} if OVERRIDE in options else kernels.of(patcher),
        injections=list(leaves(patcher.injections)),
        options={key: value for key, value in kept.items() if not is_plain(value)},
        compiling=patcher.model_options.get("torch_compile_kwargs", {"dynamic": None}) if compiled else None,
    )
    plain = {key: value for key, value in kept.items() if key not in patch_set.options}
    if patch_set.patches:
        plain["uuids"] = [str(each) for each in options.get("uuids", ())]
        patch_set.options.update({key: options[key] for key in ("context_window",) if key in options})
    return plain, patch_set


def overrides_attention(patcher: Any) -> Any:
    return patcher.model_options.get("transformer_options", {}).get(OVERRIDE)


def check_model(patcher: Any) -> None:
    """Raise for the patches that are known to be unfit without validation."""
    divide(patcher, patcher.model_options.get("transformer_options", {}), Found())
    for path, patch in patcher.object_patches.items():
        if re.fullmatch(r"diffusion_model(\.(_?forward|\w*blocks))?|_?apply_model|forward", path):
            raise unfit([patch], "replaces the network's way through its layers")
        if "." in path and not path.startswith(_NETWORK):
            raise unfit([patch], f"replaces {path}, which only ComfyUI's own loading puts in place")
    if any(leaves(patcher.weight_wrapper_patches)):
        raise unfit(patcher.weight_wrapper_patches, "changes weights while they are used")
    if patcher.forced_hooks and patcher.forced_hooks.hooks:
        raise unfit(patcher.forced_hooks.hooks, "changes weights during sampling")
    if keys := [key for key, models in patcher.additional_models.items() if models]:
        raise UnfitError(f"A node runs further models beside this one ({', '.join(keys)})")
    for kind, callbacks in patcher.callbacks.items():
        if kind not in _HOST_CALLBACKS and any(leaves(callbacks)):
            raise unfit(callbacks, f"acts on the model in ComfyUI's own process ({kind})")


def check_conditioning(entries: Any, socket: str, unfit_keys: tuple[str, ...] = ("control", "gligen", "hooks")) -> None:
    for values in entries:
        for key in unfit_keys:
            if values.get(key) is not None:
                fix = "Bypass the node that adds it to use the pool."
                raise UnfitError(f"{socket} has {key}, which must run in ComfyUI's own process", fix)


def _refuse(socket: str, what: str, source: Any, fix: str = _USE_MODEL_NODE) -> None:
    if names := titles.titled(leaves(source)):
        raise InputError(f"{socket} has {what} ({names}), which this sampler cannot apply. {fix}")


def wrappers(patcher: Any) -> dict[str, dict[Any, list[Any]]]:
    """Returns the MODEL's wrappers by kind and key, without those that the pool takes the place of."""
    return {
        kind: {key: each for key, each in by_key.items() if key not in (KEY, COMPILE, talk.WRAPPER)}
        for kind, by_key in patcher.wrappers.items()
    }


def step_callbacks(patcher: Any) -> dict[str, Any]:
    return {kind: by_key for kind, by_key in patcher.callbacks.items() if kind == _STEP_CALLBACK}


def _wrappers_of(patcher: Any, kind: str) -> list[Any]:
    in_options = patcher.model_options.get("transformer_options", {}).get("wrappers", {})
    return [wrappers(patcher).get(kind, {}), in_options.get(kind, {})]


def _names_a_model_call(function: Any) -> bool:
    """Whether a function's code names a model call. It may make it for some latents only, which a dry run misses."""
    return "calc_cond_batch" in getattr(getattr(function, "__code__", None), "co_names", ())


def around_calls(patcher: Any) -> list[Any]:
    """The patches that need a stock guider's own way of calling the model."""
    options = patcher.model_options
    others = [value for key, value in options.items() if key not in _BLOCK_OPTIONS]
    found = [wrappers(patcher), options.get("transformer_options", {}).get("wrappers", {}), step_callbacks(patcher)]
    guidance = list(leaves([options.get(key, []) for key in GUIDANCE]))
    seen_to_call = patcher in _findings and _findings[patcher].guidance_calls_model
    calling = list(filter(_names_a_model_call, guidance)) or guidance * seen_to_call
    return [each for each in leaves([others, found]) if not is_plain(each)] + calling


def check_for_queue(patcher: Any, socket: str, feature_cache: bool) -> None:
    """Refuse the patches that would give a wrong result when a video is sampled block by block."""
    _refuse(socket, "context windows", patcher.model_options.get("context_handler", []))
    _refuse(socket, "a wrapper around the sampler", _wrappers_of(patcher, "sampler_sample"))
    if feature_cache:
        what = "a patch that may skip or repeat the model calls that fill the feature cache"
        _refuse(socket, what, around_calls(patcher), "Set lookahead_latents to 0, or bypass that node.")


def refuse_sampling_wrapper(patcher: Any, socket: str) -> None:
    _refuse(socket, "a wrapper that changes the sampling's inputs or result", _wrappers_of(patcher, "outer_sample"))


def refuse_shared_state(patcher: Any, socket: str) -> None:
    functions = [patcher.model_options.get(key, []) for key in GUIDANCE]
    what = "guidance that remembers earlier steps in a place that all blocks would share"
    _refuse(socket, what, functions, "Remove the node that adds it, or make the clip one block.")
