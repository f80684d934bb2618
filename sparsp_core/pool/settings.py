"""A pool's settings, as the user gives them."""

from dataclasses import dataclass

from sparsp_core.errors import InputError
from sparsp_core.planner.planner import Constraints
from sparsp_core.pool import devices

EXCHANGES = ("auto", "routed", "ulysses")
TRANSPORTS = ("auto", "shared", "distributed")
LINK_PRECISIONS = ("exact", "int8")


@dataclass(frozen=True, kw_only=True)
class PoolSettings:
    devices: str = "auto"
    stages: int = 0
    exchange: str = "auto"
    transport: str = "auto"
    idle_minutes: float = 10
    trace: bool = False
    link_precision: str = "exact"
    without: tuple[str, ...] = ()  # machines that were lost in this run

    def __post_init__(self) -> None:
        devices.parse(self.devices)
        for name, options in (("exchange", EXCHANGES), ("transport", TRANSPORTS), ("link_precision", LINK_PRECISIONS)):
            if getattr(self, name) not in options:
                raise InputError(f"{name} is {getattr(self, name)!r}. Choose one of: {', '.join(options)}.")
        for name in ("stages", "idle_minutes"):
            if not getattr(self, name) >= 0:
                raise InputError(f"{name} is {getattr(self, name)}. Set it to 0 or more.")

    @property
    def constraints(self) -> Constraints:
        return Constraints(stages=self.stages, exchange=self.exchange, may_drop_cards=not devices.parse(self.devices))
