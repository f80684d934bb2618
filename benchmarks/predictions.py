"""The simulator's predictions for RTX 4090s: Wan 14B at 480p. Nothing here is measured."""

import dataclasses
from unittest import mock

from benchmarks.common import IMAGES, Results
from sparsp_core.cli.plan import MODELS, describe
from sparsp_core.planner import cost, planner, profiles
from sparsp_core.planner.blocks import BlockSettings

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
        return seconds(cards, frames, steps, stages=1, exchange="ulysses")


def main() -> None:
    from matplotlib.figure import Figure

    results, figure = Results("predictions"), Figure(figsize=(10, 3.3), layout="constrained")
    results.add("calibration", one_card=seconds(1, 81, 50) / 50, eight_cards=blocking_ulysses(8, 81, 50) / 50)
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
