"""Prompts that a model passes through layers of their own before sampling. A worker does that, once for each."""

from typing import Any

from torch import Tensor

from sparsp_core.host.engine.session import Session
from sparsp_core.host.model.model import Model
from sparsp_core.host.runner.requests import CallMethod


class PreparedTexts:
    def __init__(self, session: Session, model: Model) -> None:
        self._session, self._model = session, model
        self._known: list[tuple[Tensor, tuple[str, dict[str, Any]], Tensor]] = []

    def __call__(self, method: str, text: Tensor, **options: Any) -> Tensor:
        for given, given_options, prepared in self._known:
            if given_options == (method, options) and given.equal(text):
                return prepared
        request = CallMethod(self._model.key, method, (text,), options)
        (prepared,) = self._session.pool.call(self._session.layout.members[:1], request)
        self._known.append((text, (method, options), prepared.cpu()))
        return self._known[-1][2]
