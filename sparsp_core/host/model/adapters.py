"""Which adapter a model gets, and what trials have shown of that since the model was loaded."""

import importlib
import weakref
from typing import Any

from sparsp_core.host import seams
from sparsp_core.host.families import adapter_name
from sparsp_core.host.families.base import Args
from sparsp_core.parallel.job import Problem

Findings = dict[frozenset[str], Problem | None]  # by the inputs that a call had, which decide its way through the model
_findings: "weakref.WeakKeyDictionary[Any, Findings]" = weakref.WeakKeyDictionary()


def findings(model: Any) -> Findings:
    return _findings.setdefault(model, {})


def kind_of_call(inputs: Args) -> frozenset[str]:
    return frozenset(name for name, value in inputs.items() if value is not None)


def chosen(model: Any) -> str:
    refuted = any(problem and problem.kind == "unfit" for problem in findings(model).values())
    return "" if refuted else adapter_name(model)


def is_own(model: Any, adapter: str) -> bool:
    return (type(model).__module__, type(model).__name__) == ("comfy.model_base", adapter)


def is_proven(model: Any, adapter: str) -> bool:
    """The pack's tests have compared this very class with stock, on this very ComfyUI."""
    return is_own(model, adapter) and importlib.import_module("comfyui_version").__version__ in seams.VERSIONS
