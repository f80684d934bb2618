"""The simulator's predictions for RTX 4090s: Wan 14B at 480p, and MiniMax H3. Nothing here is measured."""

import dataclasses
from unittest import mock

from benchmarks.common import IMAGES, Results
from sparsp_core.cli.plan import describe
from sparsp_core.planner import cost, planner, profiles
from sparsp_core.planner.blocks import BlockSettings
from sparsp_core.planner.profiles import MODELS

CARD = profiles.CARDS["4090"]
COUNTS = (2, 4, 8)


def seconds(
    cards: int,
    frames: int,
    steps: int,
    mode: str = "auto",
    attention: str = "dense",
    link: str = "exact",
    **constraints: object,
) -> float:
    work = describe(
        MODELS["wan-14b"],
        (832, 480),
        frames,
        steps,
        1 if steps == 4 else 5,
        BlockSettings(context_mode=mode),
        attention,
    )
    work = dataclasses.replace(work, link_precision=link)
    roomy = dataclasses.replace(CARD, memory=1 << 40) if cards == 1 else CARD  # offloading would flatter the pool
    return planner.choose(work, [roomy] * cards, planner.Constraints(**constraints)).seconds  # type: ignore[arg-type]


def blocking_ulysses(cards: int, frames: int, steps: int) -> float:
    with mock.patch.object(cost, "QUERIES_PER_GROUP", 1 << 40):
        return seconds(cards, frames, steps, stages=1, exchange="ulysses", micro_batches=False)


def with_sage(model: str, size: tuple[int, int], frames: int) -> dict[str, list[float]]:
    """One clip with no guidance, over one card that also has Sage, by slot."""
    work, found = describe(MODELS[model], size, frames, 4, 1, BlockSettings()), {}
    card = dataclasses.replace(profiles.with_sage(CARD), memory=1 << 40)
    alone = planner.choose(work, [card], planner.Constraints()).seconds
    for generation, lanes in (3, 4), (4, 4), (4, 8):
        cards = [profiles.in_slot(card, generation, lanes)]
        times = (planner.choose(work, cards * count, planner.Constraints(by_heads=True)).seconds for count in COUNTS)
        found[f"PCIe {generation} x{lanes}"] = [round(alone / each, 2) for each in times]
    return found


def main() -> None:
    from matplotlib.figure import Figure

    results, figure = Results("predictions"), Figure(figsize=(10, 3.3), layout="constrained")
    for model, size, frames in ("wan-14b", (832, 480), 81), ("h3", (832, 480), 124), ("h3", (1344, 768), 243):
        results.add(f"Sage, {model}, {size}, {frames} frames", **with_sage(model, size, frames))
    for axes, (frames, steps) in zip(
        figure.subplots(1, 4, sharey=True), [(81, 4), (81, 50), (1025, 4), (1025, 50)], strict=True
    ):
        alone = seconds(1, frames, steps)
        lines = {
            "SparSP, dense": [alone / seconds(n, frames, steps) for n in COUNTS],
            "SparSP, int8": [alone / seconds(n, frames, steps, link="int8") for n in COUNTS],
            "SparSP, radial": [alone / seconds(n, frames, steps, attention="radial") for n in COUNTS],
            "SparSP, radial and int8": [
                alone / seconds(n, frames, steps, attention="radial", link="int8") for n in COUNTS
            ],
            "Ulysses": [alone / blocking_ulysses(n, frames, steps) for n in COUNTS],
            "ring": [alone / seconds(n, frames, steps, stages=1, exchange="routed") for n in COUNTS],
            "DualParal alone": [
                seconds(1, frames, steps, "paper") / seconds(n, frames, steps, "paper", stages=n) for n in COUNTS
            ],
        }
        results.add(
            f"{frames} frames, {steps} steps", **{name: [round(v, 1) for v in line] for name, line in lines.items()}
        )
        for name, line in lines.items():
            axes.plot(
                COUNTS,
                line,
                marker="x" if "int8" in name else "o",
                linestyle="--" if "int8" in name else "-",
                label=name,
            )
        axes.set(title=f"{frames:,} frames, {steps} steps", xticks=COUNTS, xlabel="cards")
    figure.axes[0].set_ylabel("predicted speed-up")
    figure.legend(handles=figure.axes[0].lines, loc="outside lower center", ncols=len(lines), fontsize=8)
    figure.savefig(IMAGES / "predictions.png", dpi=100)


if __name__ == "__main__":
    main()
