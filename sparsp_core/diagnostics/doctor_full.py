"""What `doctor --full` adds: the checks for cards, and short forms of the link, attention and template benchmarks."""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import comfy.model_management as memory
import comfy.sample
import comfy.sd
import torch

from sparsp_core.attention.tiles import Grid
from sparsp_core.diagnostics import checks as card_checks
from sparsp_core.diagnostics import experts, link
from sparsp_core.diagnostics.figures import Row, compared
from sparsp_core.diagnostics.service import SERVICE, TimeCalls
from sparsp_core.engine import pools
from sparsp_core.pool import links, nvml, startup
from sparsp_core.pool.devices import Device
from sparsp_core.pool.pool import Pool
from sparsp_core.pool.settings import PoolSettings
from sparsp_core.sampling.pooled import wrappers
from sparsp_core.ui import progress

_TEMPLATE_TOLERANCE = 1e-2  # in half precision; another rounding of the merged fp8 weights gives 4e-2
_TEMPLATE_RUNS = {"first run": (0, 1.0), "next seed": (1, 1.0), "new LoRA strength": (1, 0.9)}  # seed and strength
_STEPS = 4


@dataclass(frozen=True, kw_only=True)
class Scale:
    """The sizes and repeats of the full checks. `values` are the lengths of the messages that are checked."""

    repeats: int
    values: tuple[int, ...]
    megabytes: tuple[int, ...]
    grid: Grid
    heads: int
    template: experts.Size
    latents: int


ON_CARDS = Scale(
    repeats=3,
    values=(1, 1 << 20, 20_000_001),  # the last is more than a ring holds
    megabytes=(1, 16, 200),
    grid=Grid(21, 30, 52),
    heads=4,
    template=replace(experts.REAL, layers=4),
    latents=11,
)
ON_CPUS = Scale(
    repeats=1,
    values=(1,),
    megabytes=(1,),
    grid=Grid(4, 8, 16),
    heads=1,
    template=experts.Size(heads=2, feed_forward=256, lora_rank=4, width=64, height=48, text_tokens=13, layers=2),
    latents=3,
)


def _lines(rows: Iterable[Row]) -> Iterator[str]:
    return (f"{name}: {json.dumps(figures)}" for name, figures in rows)


def _make_way() -> None:
    """Frees the cards of the toy's pool and of ComfyUI's own models."""
    pools.release()
    memory.unload_all_models()
    memory.soft_empty_cache()


def _start(devices: Sequence[Device], transport: str) -> "contextlib.closing[Pool]":
    _make_way()
    started = startup.start(devices, transport, SERVICE, {}, memory.throw_exception_if_processing_interrupted)
    if started.transport != transport:
        started.pool.close()
        raise RuntimeError(" ".join(started.notes))
    return contextlib.closing(started.pool)


def _cards() -> Iterator[str]:
    yield f"NVIDIA driver {nvml.driver_version()}"
    for _, model, _, _, capability in nvml.cards() or ():
        yield f"{model}, compute capability {'.'.join(map(str, capability))}"


def _across(devices: Sequence[Device], transport: str, scale: Scale) -> Iterator[str]:
    with _start(devices, transport) as pool:
        yield from card_checks.exchanges(pool, scale.repeats)
        if all(device.index is not None for device in devices[:2]):
            yield from card_checks.copies(pool, scale.values)


def _attention(device: Device, scale: Scale) -> Iterator[str]:
    with _start([device], "shared") as pool:
        yield from _lines(pool.call([0], TimeCalls(scale.grid, scale.heads))[0])
        yield from card_checks.kernels(pool, [0])


def _link(two: Sequence[Device], scale: Scale) -> Iterator[str]:
    _make_way()
    yield from _lines(link.rows(two, scale.megabytes, scale.repeats))


class _Template:
    """The Wan 2.2 I2V template's sampling: two experts in fp8 with a LoRA each, which take half of the steps each."""

    def __init__(self, scale: Scale) -> None:
        size, generator = scale.template, torch.Generator().manual_seed(0)
        made = (experts.expert(size, seed) for seed in range(2))
        self._experts = [(comfy.sd.load_diffusion_model_state_dict(weights), lora) for weights, lora in made]
        self._empty = torch.zeros(1, 16, scale.latents, size.height // 8, size.width // 8)
        image = {"concat_latent_image": torch.randn(self._empty.shape, generator=generator)}
        self._prompt = [[torch.randn(1, size.text_tokens, 4096, generator=generator), image]]

    def _models(self, strength: float, settings: PoolSettings | None) -> list[Any]:
        models = [comfy.sd.load_lora_for_models(model, None, lora, strength, 0)[0] for model, lora in self._experts]
        return [wrappers.on_pool(model, settings, None) for model in models] if settings else models

    def _sample(self, models: Sequence[Any], seed: int, reports: list[dict[str, Any]]) -> torch.Tensor:
        latent, noise = self._empty, comfy.sample.prepare_noise(self._empty, seed)
        for model, first in zip(models, (0, _STEPS // 2), strict=True):
            progress.runs.clear()
            span = {"start_step": first, "last_step": first + _STEPS // 2, "disable_pbar": True}
            given = _STEPS, 1.0, "euler", "simple", self._prompt, self._prompt, latent
            latent = comfy.sample.sample(model, torch.zeros_like(noise) if first else noise, *given, **span)
            for run in progress.runs.values():
                if "report" not in run.state:
                    raise RuntimeError(run.state["text"])  # it says why ComfyUI ran the model by itself
                reports.append(run.state["report"])
        return latent

    def runs(self, settings: PoolSettings | None) -> Iterator[tuple[float, torch.Tensor, list[dict[str, Any]]]]:
        """Yields each run's seconds, latents and reports. Without `settings` it is stock."""
        _make_way()
        models = functools.cache(lambda strength: self._models(strength, settings))
        for seed, strength in _TEMPLATE_RUNS.values():
            reports, began = list[dict[str, Any]](), time.perf_counter()
            latent = self._sample(models(strength), seed, reports)
            yield time.perf_counter() - began, latent, reports


def _template(settings: PoolSettings, scale: Scale) -> Iterator[str]:
    size, template = scale.template, _Template(scale)
    yield f"{size.layers} layers of {size.heads} heads, {size.width}x{size.height}, {4 * scale.latents - 3} frames"
    stock = list(template.runs(None))
    for name, (before, expected, _), (seconds, got, reports) in zip(
        _TEMPLATE_RUNS, stock, template.runs(settings), strict=True
    ):
        shown = {key: reports[-1][key] for key in ("settings", "layout", "workers")}
        yield from _lines([(name, shown | {"notes": [note for report in reports for note in report["notes"]]})])
        yield compared(f"{name}, {seconds:.2f} s against stock's {before:.2f} s", got, expected, _TEMPLATE_TOLERANCE)


def checks(settings: PoolSettings) -> dict[str, Callable[[], Iterator[str]]]:
    """Returns the full checks by title.

    All but the template run on this machine's own devices, and a single device serves as two workers.
    """
    own = pools.find_devices(settings) or (Device(),)
    several = own * 2 if len(own) == 1 else own
    scale = ON_CARDS if all(device.index is not None for device in own) else ON_CPUS
    found: dict[str, Callable[[], Iterator[str]]] = {"The driver": _cards}
    for way in sorted(set(links.ways(several, "distributed", [])) - {"unpinned"}, reverse=True):
        found[f"Attention across workers, with the {way} transport"] = functools.partial(_across, several, way, scale)
    for device in {device.model: device for device in reversed(own)}.values():
        found[f"Attention's kernels on {device.model or 'the CPU'}"] = functools.partial(_attention, device, scale)
    found["The link"] = functools.partial(_link, several[:2], scale)
    found["The Wan 2.2 I2V template, with random weights"] = functools.partial(_template, settings, scale)
    return found
