"""Predict the layout, time, memory and traffic of a job, with no weights and no GPU."""

import argparse
import dataclasses
import importlib.util
import math
import re
from collections.abc import Sequence

from sparsp_core import limits
from sparsp_core.errors import InputError
from sparsp_core.planner import cost, memory, planner, profiles
from sparsp_core.planner.blocks import MODES, BlockSettings
from sparsp_core.planner.windows import plan_windows
from sparsp_core.planner.work import Card, Route, Work
from sparsp_core.pool.settings import LINK_PRECISIONS

_TCP_SHARE, _LATENCY = 0.94, 5e-4  # of Ethernet's rate; and assumed, for a cable and a switch


@dataclasses.dataclass(frozen=True)
class NetworkShape:
    adapter: str  # its adapter's key in ADAPTERS
    width: int
    heads: int
    feed_forward: int
    layers: int
    weight_bytes: int  # of the file that most people use
    pixels_per_token: int = 16
    frames_per_latent: int = 4
    trained_latents: int = 21
    experts: int = 1
    can_cache: bool = True


MODELS = {
    "wan-1.3b": NetworkShape("WAN21", 1536, 12, 8960, 30, 2),
    "wan-14b": NetworkShape("WAN21", 5120, 40, 13824, 40, 1),
    "wan-a14b": NetworkShape("WAN21", 5120, 40, 13824, 40, 1, experts=2),
    "wan-5b": NetworkShape("WAN22", 3072, 24, 14336, 30, 2, pixels_per_token=32, trained_latents=31),
    "ltx-2b": NetworkShape(
        "LTXV", 2048, 32, 8192, 28, 2, pixels_per_token=32, frames_per_latent=8, trained_latents=16, can_cache=False
    ),
}


def _model_name(text: str) -> str:
    return next((name for name in MODELS if name.replace("-", "") == re.sub(r"[\s_-]", "", text.lower())), text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="wan-14b", type=_model_name, choices=MODELS)
    parser.add_argument("--size", default="832x480", help="width x height in pixels (default: %(default)s)")
    parser.add_argument("--frames", type=int, default=81)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--cfg", type=float, default=1)
    parser.add_argument(
        "--cards",
        default="2x4090",
        help=f"such as 4x4090 or 4090,3060, with a / between machines; each is one of {', '.join(profiles.CARDS)}",
    )
    parser.add_argument("--network", default="1", help="Gbit/s between machines (default: %(default)s)")
    parser.add_argument("--link", type=float, help="GB/s from each card, as the doctor measures it (default: 5.3)")
    parser.add_argument(
        "--link-precision", default="exact", type=str.lower, choices=LINK_PRECISIONS, help="as in the SparSP Pool node"
    )
    parser.add_argument("--stages", type=int, default=0, help="0 lets the planner choose")
    parser.add_argument("--mode", default="auto", type=str.lower, choices=MODES)
    parser.add_argument("--attention", default="dense", type=str.lower, choices=("dense", "radial", "sparge", "sol"))


def parse_cards(text: str, link: float | None = None) -> list[Card]:
    if link is not None and not link > 0:
        raise InputError(f"--link is {link}. Give it in GB/s, above 0.")
    cards = []
    for entry in re.split(r"[,;+]|(?<=[0-9i])\s+(?=[0-9r])", text.lower().strip()):
        count, _, name = re.sub(r"\s|rtx", "", entry).replace("*", "x").replace("\u00d7", "x").rpartition("x")
        if name not in profiles.CARDS or not re.fullmatch(r"([1-9][0-9]?)?", count):
            raise InputError(
                f"--cards has {entry.strip()!r}. Write 2x4090 or 4090,3060, from: {', '.join(profiles.CARDS)}."
            )
        card = profiles.CARDS[name]
        cards += [dataclasses.replace(card, link_bytes=1e9 * link) if link else card] * int(count or 1)
    limits.at_most("The number of cards", len(cards), limits.WORKERS, "List fewer.")
    return cards


def parse_machines(text: str, link: float | None = None, network: str = "1") -> list[Card]:
    found = re.fullmatch(r"([0-9]{1,6}(?:[.,][0-9]+)?)\s*(?:([gm])(?:b(?:it)?(?:/s|ps|e)?)?)?", network.strip().lower())
    if not found or not (bits := float(found[1].replace(",", ".")) * (1e6 if found[2] == "m" else 1e9)):
        raise InputError(f"--network is {network!r}. Give it in Gbit/s, such as 2.5.")
    route, parts = Route(bytes=_TCP_SHARE * bits / 8, latency=_LATENCY), re.split(r"[/|]", text)
    limits.at_most("The number of other machines", len(parts) - 1, limits.MACHINES, "List fewer.")
    names = ["", *(f"pc{number + 1}" for number in range(1, len(parts)))]
    return [
        dataclasses.replace(card, machine=name, routes={other: route for other in names if other != name})
        for name, part in zip(names, parts, strict=True)
        for card in parse_cards(part, link)
    ]


def describe(
    shape: NetworkShape,
    size: Sequence[int],
    frames: int,
    steps: int,
    cfg: float,
    blocks: BlockSettings,
    attention: str = "dense",
) -> Work:
    latents = math.ceil((frames - 1) / shape.frames_per_latent) + 1
    columns, rows = (math.ceil(side / shape.pixels_per_token) for side in size)
    if min(frames, steps, *size) < 1:
        raise InputError("--size, --frames and --steps must be 1 or more.")
    limits.check_latent((1, 1, latents, rows, columns), shape.pixels_per_token)
    limits.at_most("--steps", steps, limits.STEPS, "Use fewer.")
    settings = blocks.resolve(
        latents=latents, trained=shape.trained_latents, from_image=False, can_cache=shape.can_cache
    )
    work = Work(
        network=profiles.network(shape.width, shape.heads, shape.feed_forward, shape.layers, shape.weight_bytes),
        plan=plan_windows(settings, latents),
        area=rows * columns,
        model_calls=(1 if cfg == 1 else 2,) * steps,
        switch=steps // 2 if shape.experts == 2 and steps > 1 else None,
    )
    if attention == "dense":
        return work
    from sparsp_core.attention.settings import AttentionSettings  # only masks need torch
    from sparsp_core.attention.tiles import Grid
    from sparsp_core.models.registry import ADAPTERS

    resolved = AttentionSettings(pattern=attention).resolve(ADAPTERS[shape.adapter].published(shape.experts))
    return dataclasses.replace(work, sparsity=resolved.sparsity(Grid(work.longest, rows, columns), steps))


def main(args: argparse.Namespace) -> int:
    size = [int(number) for number in re.findall(r"[0-9]{1,9}", args.size)]
    if len(size) != 2:
        raise InputError(f"--size is {args.size!r}. Write it as 832x480.")
    cards = parse_machines(args.cards, args.link, args.network)
    if args.attention != "dense" and not importlib.util.find_spec("torch"):
        raise InputError(f"--attention {args.attention} needs torch, which this Python lacks. Use ComfyUI's Python.")
    if not math.isfinite(args.cfg):
        raise InputError(f"--cfg is {args.cfg}. Give a number.")
    blocks = BlockSettings(context_mode=args.mode)
    work = describe(MODELS[args.model], size, args.frames, args.steps, args.cfg, blocks, args.attention)
    work = dataclasses.replace(work, link_precision=args.link_precision)
    best = planner.choose(work, cards, planner.Constraints(stages=max(0, args.stages), may_drop_cards=True))
    layout = best.layout
    print("Predicted, for sampling without decoding:")
    print(f"Windows  {len(work.plan.windows)} of up to {work.longest} latents ({work.longest * work.area:,} tokens)")
    details = f" in {layout.lanes} lanes" * (layout.lanes > 1) + f", {layout.exchange}" * (layout.ranks > layout.lanes)
    print(f"Layout   {layout.stages} stage(s) x {layout.ranks} rank(s){details}")
    for worker, card in enumerate(cards):
        name = f"{card.name} on {card.machine}" if card.machine else card.name
        if worker in layout.members:
            layers = layout.layers(layout.stage_of(worker))
            print(f"         {name}: layers {layers.start} to {layers.stop - 1}, {best.memory[worker] / 1e9:.1f} GB")
        else:
            print(f"         {name}: left out, because the job is faster without it")
    for reason in best.reasons:
        print(f"Network  {reason}")
    ram = memory.ram_bytes(work, [cards[worker] for worker in layout.members if not cards[worker].machine])
    print(f"RAM      up to {ram / 1e9:.0f} GB of system memory, beside ComfyUI's own")
    print(f"Time     {best.seconds:.0f} s, the first block after {best.timeline.first_block:.0f} s")
    attention, hops = cost.traffic_bytes(work, layout)
    print(f"Traffic  {attention / 1e9:.1f} GB between ranks, {hops / 1e9:.1f} GB between stages")
    print("Schedule (the last digit of the window in work; a dot is idle)")
    print(best.timeline.draw())
    return 0
