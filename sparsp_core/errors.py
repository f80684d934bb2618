"""The errors that users see."""


class InputError(ValueError):
    """A mistake in a workflow. The message names the input, its value and the fix."""


class WorkerError(RuntimeError):
    """A worker failed. The message names its device and the cause."""


class WorkerLostError(WorkerError):
    """A worker died or froze without giving a reason, so trying again may help."""


class MachineError(InputError):
    """A listed machine cannot be used just now."""

    def __init__(self, machine: str, cause: str) -> None:
        super().__init__(f"The machine {machine} {cause}")
        self.machine, self.cause = machine, cause


class MachineLostError(WorkerLostError):
    """Another machine died, stalled, failed or lost its link, so the run should go on without it."""

    def __init__(self, machine: str, cause: str) -> None:
        super().__init__(f"The machine {machine} {cause}")
        self.machine = machine


class CrossingLostError(WorkerLostError):
    """The direct link between two machines' workers failed, so the run should go on over their TLS channels."""


class WorkerMemoryError(WorkerError):
    """A worker ran out of memory, so trying again with fewer weights on its card may help."""

    def __init__(self, text: str, worker: int = 0) -> None:
        super().__init__(text)
        self.worker = worker


class RequestError(WorkerError):
    """A worker failed on a request.

    `cause` is the exception's class and text. `request` is the kind that was being served, if it was still open.
    """

    def __init__(self, text: str, cause: str = "", request: type | None = None) -> None:
        super().__init__(text)
        self.cause, self.request = cause, request
