"""The errors that users see."""


class InputError(ValueError):
    """A mistake in a workflow. The message names the input, its value and the fix."""


class WorkerError(RuntimeError):
    """A worker failed. The message names its device and the cause."""


class WorkerLostError(WorkerError):
    """A worker died or froze without giving a reason, so trying again may help."""


class WorkerMemoryError(WorkerError):
    """A worker ran out of memory, so trying again with fewer weights on its card may help."""

    def __init__(self, text: str, worker: int = 0) -> None:
        super().__init__(text)
        self.worker = worker
