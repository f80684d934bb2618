"""What the planner knows: the cards, the network and the job, as plain numbers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from sparsp_core.planner.windows import Plan

RATES = ("matmul_flops", "attention_flops", "elementwise_bytes")  # the fields of a Card that give its speed
INT8_GROUP = 32  # values that share a scale on a link of eight bits


@dataclass(frozen=True, kw_only=True)
class Route:
    """The network between two machines, in one direction."""

    bytes: float  # per second
    latency: float

    def __str__(self) -> str:
        return f"{8 * self.bytes / 1e9:.2g} Gbit/s, {1000 * self.latency:.1f} ms"


@dataclass(frozen=True, kw_only=True)
class Card:
    """One worker's device. Rates are per second, and `memory` is what a job may use of it."""

    name: str
    matmul_flops: float
    attention_flops: float
    elementwise_bytes: float
    link_bytes: float
    memory: int
    upload_bytes: float = 0.0  # from RAM to the device; 0 where it computes on RAM itself
    overhead: int = 0  # of `memory`, what its libraries and its allocator's pool take beside our tensors
    bf16: bool = True
    copies_compete: bool = False  # on a CPU, the core that computes also moves the bytes
    machine: str = ""  # empty for ComfyUI's own
    routes: Mapping[str, Route] = field(default_factory=dict, hash=False)  # to each other machine
    lacks: frozenset[int] = frozenset()  # the layers whose weights have yet to reach its machine


@dataclass(frozen=True, kw_only=True)
class Network:
    """A transformer's sizes and costs."""

    width: int
    heads: int
    layer_weights: int  # how many a layer applies to each token
    layer_bytes: tuple[int, ...]
    other_bytes: int
    value_bytes: int
    prompt_tokens: int = 0
    prompt_flops: float = 0.0  # a layer's work on text
    entry_flops: float = 0.0  # embedding the prompt, which each worker does once in a model call


@dataclass(frozen=True, kw_only=True)
class Sparsity:
    """What the planner knows of a sparse attention pattern."""

    density: float
    traffic: Callable[[int], float]  # by the number of ranks, the K/V that routing moves as a share of a dense ring's
    dense_calls: int
    dense_layers: int
    dynamic: bool = False  # its masks are chosen in each call
    time_share: float | None = None  # a sparse call's time over a dense one's, where that was measured


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """What decoding with the VAE costs, and where it runs.

    `memory` is held all through a run, and `passing` only during a decode, when no model call runs on that worker. The
    workers that decode divide both. Each of them also holds `whole`.
    """

    memory: int
    passing: int = 0
    whole: int = 0
    most: int = 1  # workers that could share it
    parts: Mapping[int, range] = field(default_factory=dict)  # each worker's rows or layers, once it is in place
    seconds: float = 0.0  # for one latent
    on_host: str | None = None  # why it runs in ComfyUI's own process, if it does
    worker: int | None = None  # the one whose card it shares then


@dataclass(frozen=True)
class ExtraTokens:
    """A window's tokens beside its picture. Each rank has a part of the `divided` ones, and all the `shared`."""

    divided: int = 0
    shared: int = 0


@dataclass(frozen=True, kw_only=True)
class Work:
    """A job as the planner sees it."""

    network: Network
    plan: Plan
    area: int  # tokens in a latent
    model_calls: tuple[int, ...]  # how many a window's k-th pass makes: branches times batch
    switch: int | None = None  # the first call to a second expert
    sparsity: Sparsity | None = None
    decoding: Decoding | None = None
    link_precision: str = "exact"
    extra: tuple[ExtraTokens, ...] = ()  # for each window, or for none
    side_by_side: int = 1  # a film's shots that can run at once; this work is the largest shot's
    repeats: float = 1.0  # the whole film's work over this

    @property
    def experts(self) -> int:
        return 1 if self.switch is None else 2

    @property
    def decode_seconds(self) -> float:
        return self.side_by_side * self.decoding.seconds if self.decoding else 0.0

    def as_batch(self, cards: int) -> "Work":
        """Returns a film's work with some shots as one batch, whose calls the planner can give to lanes."""
        shots = self.side_by_side if self.side_by_side < cards else cards * min(2, self.side_by_side // cards)
        calls = tuple(shots * each for each in self.model_calls)
        return replace(self, model_calls=calls, side_by_side=shots, repeats=self.repeats / shots)

    @property
    def longest(self) -> int:
        """Latents in the longest window."""
        return max(len(window.latents) for window in self.plan.windows)

    def tokens(self, window: int) -> tuple[int, int]:
        """Counts a window's tokens: those that the ranks divide, and those that each of them has."""
        extra = self.extra[window] if self.extra else ExtraTokens()
        return len(self.plan.windows[window].latents) * self.area + extra.divided, extra.shared

    @cached_property
    def most_tokens(self) -> tuple[int, int]:
        """The most divided tokens and the most shared tokens that any window has."""
        divided, shared = zip(*map(self.tokens, range(len(self.plan.windows))), strict=True)
        return max(divided), max(shared)
