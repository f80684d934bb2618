"""Make it long: the edits that turn a stock workflow into one for a long, streamed video."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from aiohttp import web

from sparsp_core import limits, prompt
from sparsp_core.errors import InputError
from sparsp_core.models import templates
from sparsp_core.models.registry import ADAPTERS
from sparsp_core.ui.lengthen import length, samplers
from sparsp_core.ui.lengthen.workflow import Workflow

_USUAL_FPS = 24


def _latent_path(flow: Workflow, node: str) -> set[str]:
    found, unseen = set[str](), [node]
    while unseen:
        if (each := unseen.pop()) not in found:
            found.add(each)
            unseen += flow.latent_sources(each)
    return found


def _stages(flow: Workflow, chosen: Sequence[str]) -> tuple[list[str], str | None]:
    """The samplers, in order, that make one clip with a chosen one, and the node that sets the clip's length."""
    paths = {node: _latent_path(flow, node) for node in flow.nodes if flow.kind(node) in samplers.STOCK}
    makers = {node: {each for each in path if "length" in flow.inputs(each)} for node, path in paths.items()}
    of_clips = [node for node in paths if makers[node]] or list(paths)  # the others make pictures, such as depth maps
    named = [node for node in of_clips if any(f"{node}:".startswith(f"{each}:") for each in chosen)]
    if not named:
        raise InputError("There is no stock video sampler here that runs. It may be bypassed, or lead to no output.")
    first = min(named, key=lambda node: len(flow.before(node)))
    later, own = {first, *flow.after(first)}, []
    for node in of_clips:
        if makers[node] == makers[first] and paths[node] & paths[first] & paths.keys():
            own.append(node)
        elif later & {node, *flow.after(node)}:
            raise InputError(
                f"{flow.name(first)} and {flow.name(node)} make clips that are joined. A long video needs only one: "
                "bypass the part that extends the clip, and try again."
            )
        elif node in named:
            raise InputError("This subgraph makes several videos. Open it, and choose one sampler.")
    own.sort(key=lambda node: len(paths[node]))
    if len(makers[first]) > 1 or not all(node in paths[own[-1]] for node in own):
        raise InputError(f"The latents of {flow.name(first)} are split or joined on their way. Keep one line of them.")
    return own, next(iter(makers[first]), None)


def _seconds(typed: Any) -> float:
    try:
        seconds = float(str(typed).strip().lower().removesuffix("s").replace(",", "."))
    except ValueError:
        seconds = 0
    if not seconds > 0:
        raise InputError(f"{str(typed)[:40]!r} is not a number of seconds. Write something like 30.")
    limits.at_most("The number of seconds", seconds, limits.LATENTS, "Ask for fewer.")
    return seconds


def convert(
    graph: prompt.Graph, editors: dict[str, Any], chosen: Sequence[str], seconds: Any, classes: Mapping[str, Any]
) -> Workflow:
    """`editors` is the same workflow in the editor's format. `chosen` are the ids of a sampler, or of a subgraph."""
    limits.at_most("The number of nodes", len(graph), limits.NODES, "Convert it by hand.")
    seconds, flow, support = _seconds(seconds), Workflow(graph, classes), templates.judge(editors)
    stages, maker = _stages(flow, chosen)
    if support and support.speed != "unknown" and not support.long:
        raise InputError(f"With {support.model}, {support.why}. The SparSP switch still speeds up what it can.")
    rates = [(node, name) for node in flow.after(stages[-1]) for name in ("fps", "frame_rate")]
    rate = next((socket for socket in rates if socket[1] in flow.inputs(socket[0])), None)
    if not rate and not support:
        raise InputError("This sampler does not lead to a video.")
    video = ADAPTERS[support.model].long_video(support.model) if support and support.long else None
    fps = (rate and flow.known(*rate)) or (video.fps if video else _USUAL_FPS)
    length.set_length(flow, maker, stages[-1], seconds, rate, fps)
    samplers.stream(flow, samplers.replace(flow, stages))
    return flow


async def route(request: web.Request) -> web.Response:
    try:
        body, classes = await request.json(), sys.modules["nodes"].NODE_CLASS_MAPPINGS
        flow = convert(body["prompt"], body["workflow"], body["nodes"], body["seconds"], classes)
    except InputError as error:
        return web.json_response({"error": str(error)}, status=400)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        return web.json_response({"error": f"The workflow could not be read ({error!r})."}, status=400)
    return web.json_response({"edits": flow.edits, "notes": flow.notes})
