"""Workers whose links can be broken on purpose."""

from dataclasses import dataclass
from unittest import mock

from sparsp_core.diagnostics.service import CheckService
from sparsp_core.pool.protocol import Request, serves

SERVICE = "tests.gpu.link_service:BreakableService"


@dataclass(frozen=True)
class Break(Request):
    """From now on this function of `copier` orders nothing."""

    function: str


class BreakableService(CheckService):
    @serves(Break)
    def break_function(self, request):
        mock.patch(f"sparsp_core.transport.copier.{request.function}", lambda *_: None).start()
