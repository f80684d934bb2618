"""How the host asks a worker for something: a typed request, which one method of the worker's service answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from sparsp_core.transport.values import record

Reply = TypeVar("Reply")
Server = TypeVar("Server")

_METHODS: dict[type, str] = {}


class Request(Generic[Reply]):
    """Subclasses are dataclasses of plain values, tensors and records. Tensors arrive on the worker's device."""

    on_cpu: ClassVar[bool] = False  # set where its tensors must stay in RAM

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        record(cls)

    def lag(self, worker: int) -> int:
        """How many later requests may go ahead of it on this worker."""
        return 0


def serves(kind: type[Request[Reply]]) -> Callable[[Callable[[Server, Any], Reply]], Callable[[Server, Any], Reply]]:
    """Mark the method that answers this kind of request. A subclass overrides it by name."""

    def mark(method: Callable[[Server, Any], Reply]) -> Callable[[Server, Any], Reply]:
        _METHODS[kind] = method.__name__
        return method

    return mark


def answer(service: object, request: Request[Reply]) -> Reply:
    return getattr(service, _METHODS[type(request)])(request)


@dataclass(frozen=True)
class Reset(Request[None]):
    """Forget what a run left behind."""
