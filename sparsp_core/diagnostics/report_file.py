"""The file that `doctor --full` writes for a bug report."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from sparsp_core.diagnostics.redact import redact
from sparsp_core.errors import InputError
from sparsp_core.network import machines


class _Warnings(logging.Handler):
    def __init__(self, write: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._write = write

    def emit(self, record: logging.LogRecord) -> None:
        self._write("\n".join(f"    log: {line}" for line in self.format(record).splitlines()))


def _other_machines() -> list[str]:
    with contextlib.suppress(InputError):
        return [word for machine in machines.listed().values() for word in (machine.name, machine.address[0])]
    return []


@contextlib.contextmanager
def report_file(path: Path) -> Iterator[Callable[[str], None]]:
    """Give a function that adds a line. The log's warnings are added too, and so is an error that ends the block.

    Each line is redacted and on disk at once, so that a crash leaves a file that tells how far the checks came.
    """
    names = _other_machines()
    with path.open("w", encoding="utf-8", errors="replace") as file:

        def write(text: str) -> None:
            print(redact(text, names), file=file, flush=True)

        logging.getLogger().addHandler(warnings := _Warnings(write))
        try:
            yield write
        except BaseException as error:
            logging.error("The doctor did not finish: %r", error, exc_info=not isinstance(error, InputError))
            raise
        finally:
            logging.getLogger().removeHandler(warnings)
