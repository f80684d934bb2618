"""What a sampler asks of the engine: the node's request, and the computation that it comes to."""

from dataclasses import dataclass

from sparsp_core.attention.settings import Attention
from sparsp_core.attention.tiles import Grid
from sparsp_core.engine.decoding.streaming import StreamingVae
from sparsp_core.engine.model import Model
from sparsp_core.planner.work import Work
from sparsp_core.pool.settings import PoolSettings


@dataclass(frozen=True, kw_only=True)
class SampleRequest:
    """What a node was asked to run on a pool. SparSP Model makes one as it is, and the samplers extend it."""

    models: tuple[Model, ...]
    pool: PoolSettings
    attention: Attention


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The size of a request. `grid` is its longest window's tokens, and `vae` decodes while the pool samples."""

    work: Work
    grid: Grid
    vae: StreamingVae | None = None
