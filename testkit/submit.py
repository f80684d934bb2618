"""Runs a graph on a server and waits for its end."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sparsp_core.cli.client import Client, session
from testkit.graph import Graph
from testkit.server import Server


@dataclass
class Outcome:
    """Each event has the seconds from submitting to its arrival."""

    events: list[tuple[float, str, dict[str, Any]]] = field(default_factory=list)
    outputs: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0

    def of_kind(self, wanted: str) -> list[dict[str, Any]]:
        return [data for _, kind, data in self.events if kind == wanted]

    @property
    def report(self) -> dict[str, Any]:
        listed = [json.loads(output["report"][0]) for output in self.outputs.values() if "report" in output]
        sent = [status["report"] for status in self.of_kind("sparsp.status") if status.get("report")]
        return listed[0] if listed else sent[-1]


def submit(
    server: Server,
    graph: Graph | dict[str, Any],
    watch: Callable[[str, dict[str, Any]], object] | None = None,
    switch: dict[str, Any] | None = None,
) -> Outcome:
    """`watch` sees each event as it comes. A refusal, failure or cancel raises ServerError."""

    async def follow() -> Outcome:
        outcome, began = Outcome(), time.perf_counter()
        async with session() as http:
            client = Client(http, server.address, patience=1)
            async for kind, data in client.run(graph.nodes if isinstance(graph, Graph) else graph, switch):
                outcome.seconds = time.perf_counter() - began
                outcome.events.append((outcome.seconds, kind, data))
                if watch:
                    watch(kind, data)
            outcome.outputs = await client.outputs()
        return outcome

    return asyncio.run(follow())
