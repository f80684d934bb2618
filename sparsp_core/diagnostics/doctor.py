"""Checks a machine: its devices, links and kernels, and a toy run on the pool against one process."""

import functools
import importlib.metadata
import logging
import platform
import time
from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_management as memory
import comfy.sample
import comfy.sd
import comfy.utils
import psutil
import torch

from sparsp_core import bootstrap, comfy_compat, files, toy
from sparsp_core.attention.settings import AttentionSettings
from sparsp_core.diagnostics import doctor_full, slots
from sparsp_core.diagnostics.figures import compared
from sparsp_core.engine import pools
from sparsp_core.engine.engine import Engine
from sparsp_core.engine.handle import PoolHandle
from sparsp_core.errors import InputError, MachineError
from sparsp_core.planner.blocks import BlockSettings
from sparsp_core.pool.requests import ChooseKernel
from sparsp_core.pool.settings import PoolSettings
from sparsp_core.remote import machines
from sparsp_core.sampling.job import VideoJob
from sparsp_core.sampling.pooled import wrappers
from sparsp_core.sampling.request import SamplerSettings, make_request
from sparsp_core.sampling.run import run
from sparsp_core.ui.output import OutputSettings
from sparsp_core.ui.progress import Progress
from sparsp_core.video import mp4
from sparsp_core.video.frames import bt709_planes

_TOLERANCE = 2e-3  # in fp32, with room for a card's TF32 convolutions
_VIDEO_TOLERANCE = 0.012  # H.264 at its best gives 0.005, and the wrong colour matrix 0.05
_LATENTS, _CELLS = 9, 16


def _version(*packages: str) -> str:
    for package in packages:
        try:
            return importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return "none"


def _machine(settings: PoolSettings) -> Iterator[str]:
    yield (
        f"{platform.platform()}, Python {platform.python_version()}, {psutil.virtual_memory().total / 1e9:.0f} GB "
        "of RAM"
    )
    yield f"ComfyUI {comfy_compat.version()} on {memory.get_torch_device()} (SparSP is tested on {comfy_compat.TESTED})"
    nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
    triton = _version("triton", "triton-windows")
    yield f"torch {torch.__version__}, CUDA {torch.version.cuda}, NCCL {nccl}, Triton {triton}, PyAV {_version('av')}"
    yield f"GPU mask set by the user: {bootstrap.user_mask()}"
    yield from pools.hidden_cards(settings)
    comfy_compat.require()


def _other_machines() -> Iterator[str]:
    faults = []
    for name, offer in machines.discovery.offers(machines.listed().values(), pools.own_versions(), needed=True).items():
        if isinstance(offer, MachineError):
            faults.append(str(offer))
            continue
        yield f"{name} offers {', '.join(model or 'cpu' for _, model, _ in offer.devices)}"
        yield f"  {', '.join(f'{what} {version}' for what, version in offer.versions.items())}"
    if faults:
        raise RuntimeError(" ".join(faults))


def _describe(handle: PoolHandle) -> Iterator[str]:
    pool, cards = handle.pool, handle.started.cards()
    yield f"transport: {handle.started.transport}; every link's content was checked"
    yield from (*handle.started.notes, *handle.notes)
    for ends, route in handle.started.routes.items():
        yield f"network between {' and '.join(name or 'this machine' for name in sorted(ends))}: {route}"
    for worker, (device, card) in enumerate(zip(pool.devices, cards, strict=True)):
        link = f", link {card.link_bytes / 1e9:.1f} GB/s" if len(pool.machines[device.place]) > 1 else ""
        yield (
            f"{device.name} {device.model}: {card.memory / 1e9:.1f} GB usable, "
            f"{card.matmul_flops / 1e12:.2f} TFLOP/s, "
            f"attention {card.attention_flops / 1e12:.2f} TFLOP/s{link}, bf16 {card.bf16}, peers "
            f"{list(device.peers)}"
        )
        halves = [torch.float16, torch.bfloat16][: 1 + card.bf16] if device.index is not None else []
        for dtype in (torch.float32, *halves):
            ((name, reason),) = pool.call([worker], ChooseKernel(dtype, 128))
            yield f"  {dtype} kernel: {name} ({reason})"
    if len(own := [cards[worker] for worker in pool.near if pool.devices[worker].index is not None]) > 1:
        yield from slots.advice(own)


def _workers(settings: PoolSettings) -> Iterator[str]:
    with Engine(settings, Progress(memory.throw_exception_if_processing_interrupted)) as engine:
        yield from engine.run(lambda handle: list(_describe(handle))) or ()
    if engine.notes:  # a run would have recovered, but the user should know
        raise RuntimeError(" ".join(engine.notes))


class _Toy:
    def __init__(self, settings: PoolSettings) -> None:
        self._settings = settings
        self._model = comfy.sd.load_diffusion_model(str(toy.MODEL_FILE), model_options={"dtype": torch.float32})
        self._prompts = [[[toy.embed(*words), {}]] for words in (("red", "circle", "right"), (toy.ANY,) * 3)]
        self._empty = torch.zeros(1, 16, _LATENTS, _CELLS, _CELLS)

    def _sample(self, model: Any) -> torch.Tensor:
        noise = comfy.sample.prepare_noise(self._empty, 1)
        return comfy.sample.sample(
            model, noise, 2, 2.0, "euler", "simple", *self._prompts, self._empty, disable_pbar=True
        )

    def _on_pool(self, stages: int, exchange: str, pattern: str = "dense") -> torch.Tensor:
        settings = PoolSettings(**{**vars(self._settings), "stages": stages, "exchange": exchange})
        return self._sample(wrappers.on_pool(self._model, settings, AttentionSettings(pattern=pattern, dense_steps=0)))

    def against_one_process(self) -> Iterator[str]:
        workers, expected = len(pools.find_all(self._settings)[0]), self._sample(self._model)
        stages = max(count for count in range(1, 6) if workers % count == 0)
        yield compared(f"{stages} stage(s)", self._on_pool(stages, "auto"), expected, _TOLERANCE)
        if workers > 1:
            for exchange in ("routed", "ulysses"):
                yield compared(f"{workers} ranks, {exchange}", self._on_pool(1, exchange), expected, _TOLERANCE)
        routed, blocking = self._on_pool(1, "routed", "radial"), self._on_pool(stages, "ulysses", "radial")
        yield compared("radial as ranks against radial as stages", routed, blocking, _TOLERANCE)

    def streaming(self) -> Iterator[str]:
        vae = comfy.sd.VAE(sd=comfy.utils.load_torch_file(str(toy.VAE_FILE)))
        request = make_request(
            SamplerSettings.stock(1, 3, "euler", "simple", 1.0),
            OutputSettings(save_output=False, crf=1, keep_take=False),
            model=self._model,
            positive=self._prompts[0],
            negative=self._prompts[1],
            latent_image={"samples": self._empty[..., :8, :8]},
            cfg=1.0,
            vae=vae,
            pool=self._settings,
            blocks=BlockSettings(context_mode="paper", block_latents=2, context_latents=2, lookahead_latents=2),
        )
        result = run([VideoJob(request)])
        planes = torch.stack([torch.from_numpy(frame) for frame in mp4.read_planes(result.videos[0])])
        files.discard(result.videos[0])
        assert result.latent
        expected = bt709_planes(vae.decode(result.latent["samples"])[0].float())
        yield compared(f"{len(planes)} frames in H.264 against ComfyUI's decode", planes, expected, _VIDEO_TOLERANCE)


def examine(
    settings: PoolSettings | None, show: Callable[[str], None] = lambda _: None, *, full: bool = False
) -> tuple[str, bool]:
    """Runs the checks, and returns the report, summary first, and whether all passed. `show` gets each line at once."""
    names = ",".join(device.name for device in pools.find_all(settings or PoolSettings())[0])
    chosen = PoolSettings(devices=names, transport=settings.transport if settings else "auto")
    toy_run = functools.cache(lambda: _Toy(chosen))
    checks: dict[str, Callable[[], Iterator[str]]] = {
        "Machine": lambda: _machine(settings or PoolSettings()),
        **({"Other machines": _other_machines} if machines.listed() else {}),
        "Workers": lambda: _workers(chosen),
        "The toy on the pool against one process": lambda: toy_run().against_one_process(),
        "The feature cache, decoding and streaming": lambda: toy_run().streaming(),
        **(doctor_full.checks(chosen) if full else {}),
    }
    lines: list[str] = []
    failed, began = 0, time.monotonic()

    def say(line: str) -> None:
        lines.append(line)
        show(line)

    for title, check in checks.items():
        say(title)
        try:
            with torch.inference_mode():
                for line in check():
                    say(f"  {line}")
        except memory.InterruptProcessingException:
            raise
        except Exception as error:
            logging.error("SparSP: a check failed.", exc_info=not isinstance(error, InputError))
            failed += 1
            say(f"  FAILED: {str(error) or type(error).__name__}")
    say(f"{f'{failed} check(s) FAILED' if failed else 'All checks passed'} in {time.monotonic() - began:.0f} s.")
    return "\n".join([lines.pop(), *lines]), not failed


def examine_with_progress(settings: PoolSettings | None) -> str:
    """Runs the checks and returns the report, which the node's panel shows as it grows."""
    lines: list[str] = []
    progress = Progress(memory.throw_exception_if_processing_interrupted, has_panel=True)

    def show(line: str) -> None:
        lines.append(line)
        progress.update(text="Checking. It takes about a minute.", lines=list(lines))

    with progress, progress.muting_nested():
        report, well = examine(settings, show)
        verdict, *details = report.splitlines()
        progress.update(phase="done" if well else "failed", text=verdict, lines=details)
    return report
