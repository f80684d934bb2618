"""How a video is cut into blocks, which samplers own, and windows, which the model sees."""

import bisect
import itertools
from dataclasses import dataclass
from functools import cached_property

from sparsp_core.planner.blocks import Blocks, BlockSettings


@dataclass(frozen=True)
class Source:
    """Latents of one block in a window.

    For the window's k-th pass they are as the block's sampler had them at call k + `lead`. With a
    `lead` of None they are the finished latents, noised again to the window's level.
    """

    block: int
    latents: range
    lead: int | None


@dataclass(frozen=True)
class Window:
    """The latents that the model sees at once."""

    sources: tuple[Source, ...]
    kept: range  # the end of the window, whose predictions are used
    weights: tuple[int, ...]  # of those predictions
    feeds: range  # the blocks that they go to

    @cached_property
    def latents(self) -> list[int]:
        return [latent for source in self.sources for latent in source.latents]

    @property
    def dropped(self) -> int:
        return len(self.latents) - len(self.kept)


@dataclass(frozen=True)
class Plan:
    """A video's blocks and windows. The first `given` blocks come from an earlier video, and the others are sampled."""

    settings: Blocks
    blocks: tuple[range, ...]
    given: int
    windows: tuple[Window, ...]

    @property
    def whole(self) -> bool:
        return len(self.blocks) == 1

    @cached_property
    def feeders(self) -> list[list[int]]:
        """For each block, the windows that predict some of it."""
        found: list[list[int]] = [[] for _ in self.blocks]
        for index, window in enumerate(self.windows):
            for block in window.feeds:
                found[block].append(index)
        return found

    @cached_property
    def readers(self) -> list[list[tuple[int, Source]]]:
        """For each block, the windows that contain some of it."""
        found: list[list[tuple[int, Source]]] = [[] for _ in self.blocks]
        for index, window in enumerate(self.windows):
            for source in window.sources:
                found[source.block].append((index, source))
        return found

    def lookahead(self, window: int) -> int:
        """How many latents of the next window this one sees through the feature cache."""
        if window + 1 == len(self.windows):
            return 0
        return min(self.settings.lookahead_latents, len(self.windows[window + 1].kept))


def _ranges(cuts: list[int]) -> list[range]:
    return [range(start, stop) for start, stop in itertools.pairwise(cuts)]


def plan_windows(settings: Blocks, latents: int, given: int = 0) -> Plan:
    """The plan for a video of `latents`, of which the first `given` are fixed."""
    size, context = settings.block_latents, settings.context_latents
    blend = settings.context_mode == "blend"
    origin = max(0, given - context)
    starts = list(range(origin, max(origin + 1, latents - context), size))
    cuts = [given, *(start if blend else start + context for start in starts[1:]), latents]
    fixed = _ranges([*range(0, given, size), given])
    # Where context equals block, the second window starts at the given video's end, and owns nothing new.
    blocks = (*fixed, *(block for block in _ranges(cuts) if block))
    firsts = [block.start for block in blocks]

    def owners(span: range) -> range:
        return range(bisect.bisect(firsts, span.start) - 1, bisect.bisect(firsts, span.stop - 1))

    def sources(span: range, lead: int | None) -> list[Source]:
        return [
            Source(
                b,
                range(max(span.start, blocks[b].start), min(span.stop, blocks[b].stop)),
                None if b < len(fixed) else lead,
            )
            for b in (owners(span) if span else ())
        ]

    windows = []
    for start in starts:
        stop = min(start + size + context, latents)
        if blend:
            start = max(origin, stop - size - context)  # the last window moves back to full length, as stock's does
        kept = range(max(start, given) if blend or start == origin else start + context, stop)
        lead = {"paper": 1, "chain": None}.get(settings.context_mode, 0)
        before = sources(range(start - (settings.lead_in and start > 0), kept.start), lead)
        if settings.anchor and start > 0:
            before = sources(range(1), None if settings.context_mode == "chain" else 0) + before
        weights = tuple(min(i - start + 1, stop - i) if blend else 1 for i in kept)
        windows.append(Window((*before, *sources(kept, 0)), kept, weights, owners(kept)))
    return Plan(settings, blocks, len(fixed), tuple(windows))


def whole_clip(latents: int) -> Plan:
    """Returns the plan with one block in one window."""
    return plan_windows(
        BlockSettings().resolve(latents=latents, trained=latents, from_image=False, can_cache=False), latents
    )
