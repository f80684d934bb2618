"""Predict the layout, time, memory and traffic of a job, with no weights and no GPU."""

import argparse
import contextlib
import dataclasses
import importlib.util
import math
import re
from collections.abc import Sequence

from sparsp_core import limits
from sparsp_core.errors import InputError
from sparsp_core.planner import cost, memory, planner, profiles
from sparsp_core.planner.blocks import MODES, BlockSettings
from sparsp_core.planner.profiles import MODELS, ModelProfile
from sparsp_core.planner.work import Card, Route, Work
from sparsp_core.pool.settings import LINK_PRECISIONS

_TCP_SHARE, _LATENCY = 0.94, 5e-4  # of Ethernet's rate; and assumed, for a cable and a switch


_PATTERNS = ("radial", "sparge", "sol")


def _model_name(text: str) -> str:
    return next((name for name in MODELS if name.replace("-", "") == re.sub(r"[\s_-]|minimax", "", text.lower())), text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="wan-14b", type=_model_name, choices=MODELS)
    parser.add_argument("--size", default="832x480", help="width x height in pixels (default: %(default)s)")
    parser.add_argument("--frames", type=int, default=81)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--cfg", type=float, default=1)
    parser.add_argument(
        "--cards",
        default="2x4090",
        help=f"such as 4x4090 or 4090,3060@x4, with a / between machines; each is one of {', '.join(profiles.CARDS)}",
    )
    parser.add_argument("--network", default="1", help="Gbit/s between machines (default: %(default)s)")
    parser.add_argument("--link", type=float, help="GB/s from each card, as the doctor measures it (default: 3.2)")
    parser.add_argument(
        "--link-precision", default="exact", type=str.lower, choices=LINK_PRECISIONS, help="as in the SparSP Pool node"
    )
    parser.add_argument("--stages", type=int, default=0, help="0 lets the planner choose")
    parser.add_argument("--mode", default="auto", type=str.lower, choices=MODES)
    parser.add_argument("--attention", default="dense", type=str.lower, choices=("dense", "sage", *_PATTERNS))


def parse_cards(text: str, link: float | None = None) -> list[Card]:
    if link is not None and not link > 0:
        raise InputError(f"--link is {link}. Give it in GB/s, above 0.")
    cards = []
    for entry in re.split(r"[,;+]|(?<=[0-9i])\s+(?=[0-9r])", text.lower().strip()):
        bare, *slot = re.split(
            r"[@:]", re.sub(r"\s|rtx|pcie|gen|\.0", "", entry).replace("*", "x").replace("\u00d7", "x")
        )
        count, _, name = bare.rpartition("x")
        if name not in profiles.CARDS or not re.fullmatch(r"([1-9][0-9]?)?", count):
            raise InputError(
                f"--cards has {entry.strip()!r}. Write 2x4090 or 4090,3060@x4, from: {', '.join(profiles.CARDS)}."
            )
        card = dataclasses.replace(profiles.CARDS[name], link_bytes=1e9 * link) if link else profiles.CARDS[name]
        if slot:
            if not (found := re.fullmatch(r"([345]?)x(1|2|4|8|16)", "@".join(slot))):
                raise InputError(f"--cards has {entry.strip()!r}. Write a slot as @x4, or as @3x4 for PCIe 3.")
            card = profiles.in_slot(card, int(found[1] or 4), int(found[2]))
        cards += [card] * int(count or 1)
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
    profile: ModelProfile,
    size: Sequence[int],
    frames: int,
    steps: int,
    cfg: float,
    blocks: BlockSettings,
    attention: str = "dense",
) -> Work:
    work = profile.work(size, frames, steps, cfg, blocks)
    if attention not in _PATTERNS:
        return work
    from sparsp_core.attention.settings import AttentionSettings  # only masks need torch
    from sparsp_core.attention.tiles import Grid
    from sparsp_core.models.registry import ADAPTERS

    resolved = AttentionSettings(pattern=attention).resolve(ADAPTERS[profile.adapter].published(profile.experts))
    columns, rows = (math.ceil(side / profile.pixels_per_token) for side in size)
    return dataclasses.replace(work, sparsity=resolved.sparsity(Grid(work.longest, rows, columns), steps))


def _gain(work: Work, cards: Sequence[Card], seconds: float) -> str:
    alone = {}
    for card in (card for card in cards if not card.machine):
        with contextlib.suppress(memory.NoRoomError):
            alone[planner.choose(work, [card], planner.Constraints()).seconds] = card.name
    if not alone:
        return "no one of these cards has room for this job"
    return f"{min(alone) / seconds:.2f} times as fast as one {alone[min(alone)]} with the same attention"


def main(args: argparse.Namespace) -> int:
    size = [int(number) for number in re.findall(r"[0-9]{1,9}", args.size)]
    if len(size) != 2:
        raise InputError(f"--size is {args.size!r}. Write it as 832x480.")
    cards = parse_machines(args.cards, args.link, args.network)
    if args.attention in _PATTERNS and not importlib.util.find_spec("torch"):
        raise InputError(f"--attention {args.attention} needs torch, which this Python lacks. Use ComfyUI's Python.")
    if not math.isfinite(args.cfg):
        raise InputError(f"--cfg is {args.cfg}. Give a number.")
    blocks = BlockSettings(context_mode=args.mode)
    work = describe(MODELS[args.model], size, args.frames, args.steps, args.cfg, blocks, args.attention)
    work = dataclasses.replace(work, link_precision=args.link_precision)
    cards = list(map(profiles.with_sage, cards)) if (sage := args.attention == "sage") else cards
    best = planner.choose(
        work, cards, planner.Constraints(stages=max(0, args.stages), may_drop_cards=True, by_heads=sage)
    )
    layout = best.layout
    print("Predicted, for sampling without decoding:")
    print(f"Windows  {len(work.plan.windows)} of up to {work.longest} latents ({work.longest * work.area:,} tokens)")
    details = f" in {layout.lanes} lanes" * (layout.lanes > 1) + f", {layout.exchange}" * (layout.ranks > layout.lanes)
    details += f", {layout.micro_batching.count} micro-batches" * (layout.micro_batching.count > 1)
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
    print(f"Gain     {_gain(work, cards, best.seconds)}")
    attention, hops = cost.traffic_bytes(work, layout)
    print(f"Traffic  {attention / 1e9:.1f} GB between ranks, {hops / 1e9:.1f} GB between stages")
    print("Schedule (the last digit of the window in work; a dot is idle)")
    print(best.timeline.draw())
    return 0
