"""Workers that break their links, or fill their cards, on purpose."""

from dataclasses import dataclass
from unittest import mock

import torch

from sparsp_core.diagnostics.service import CheckService
from sparsp_core.pool.requests import Request, serves

SERVICE = "tests.gpu.link_service:BreakableService"


@dataclass(frozen=True)
class Break(Request):
    """From now on this function of `copier` orders nothing."""

    function: str


@dataclass(frozen=True)
class Take(Request):
    """Hold so many megabytes, in place of those before."""

    megabytes: int


class BreakableService(CheckService):
    @serves(Take)
    def take(self, request):
        self.taken = None
        self.taken = torch.empty(request.megabytes << 20, dtype=torch.uint8, device=self.device)

    @serves(Break)
    def break_function(self, request):
        mock.patch(f"sparsp_core.transport.copier.{request.function}", lambda *_: None).start()
