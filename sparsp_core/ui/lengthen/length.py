"""Sets a workflow's length, by following its frame counts back to the widgets that they come from."""

from collections.abc import Sequence

from sparsp_core import limits
from sparsp_core.errors import InputError
from sparsp_core.ui.lengthen.workflow import Socket, Workflow, graph_of

_COUNTS = ("length", "frames_number", "num_frames", "amount")
_KEYFRAMES = 2  # a count may leave out a first and a last picture
_GREY_CLIPS = ("WanImageToVideo", "WanFirstLastFrameToVideo")
_WAN_INPUTS = "positive negative vae width height batch_size start_image end_image clip_vision_output"


def _set_widget(flow: Workflow, widget: Socket, value: float) -> None:
    if value <= flow.options(*widget).get("max", value):
        flow.edit("set", *widget, value)
        return
    flow.edit("set", number := flow.add("PrimitiveInt", widget[0]), "value", value)  # ComfyUI does not bound a link
    flow.edit("link", *widget, number, 0)


def _solve(flow: Workflow, count: Socket, frames: int, seconds: float, fixed: Sequence[Socket]) -> None:
    """Brings a count to about so many frames with one widget, which may hold frames or seconds."""
    slack = flow.options(*count).get("step", 1) + frames / seconds / 2  # a widget may hold whole seconds only
    if flow.value(*count) == frames:
        return
    for node, name in flow.widgets_behind(*count):
        inputs, before = flow.inputs(node), flow.inputs(node)[name]
        if (node, name) in fixed or isinstance(before, str | bool):
            continue
        for inputs[name] in (frames, seconds if flow.kind(node) == "PrimitiveFloat" else round(seconds)):
            if abs((flow.known(*count) or 0) - frames) <= slack:
                _set_widget(flow, (node, name), inputs[name])
                return
        inputs[name] = before
    raise InputError(
        f"The {count[1]} of {flow.name(count[0])} is computed in a way that could not be followed back to seconds or "
        "frames. Disconnect it, and try again."
    )


def _keep_schedules(flow: Workflow, nodes: set[str], maker: str, frames: int) -> None:
    """Gives each LTXVScheduler a latent of the present length, since its shift breaks down on a long one."""
    for node in sorted(nodes):
        if flow.kind(node) == "LTXVScheduler" and flow.source(node, "latent"):
            if graph_of(node) != graph_of(maker):
                raise InputError(f"{flow.name(node)} breaks down on a long latent. Disconnect its latent first.")
            short = flow.add("EmptyLTXVLatentVideo", node, width=(maker, "width"), height=(maker, "height"))
            flow.edit("set", short, "length", frames)
            flow.edit("link", node, "latent", short, 0)


def _encode_less(flow: Workflow, maker: str, seconds: float, fps: float) -> None:
    """Puts SparSP Wan Long Video in the place of a stock node that would encode a grey clip of the whole length."""
    sees_both_ends = any(name.startswith("clip_vision_") and name.endswith("image") for name in flow.inputs(maker))
    widgets = [node for node, name in flow.widgets_behind(maker, "length") if flow.inputs(node)[name] == seconds]
    timers = [node for node in widgets if flow.kind(node) == "PrimitiveFloat" and graph_of(node) == graph_of(maker)]
    typed = not graph_of(maker) and not flow.source(maker, "length")
    if flow.kind(maker) not in _GREY_CLIPS or sees_both_ends or not (timers or typed):
        return
    long = flow.add("SparSPWanLongVideo", maker, **{name: (maker, name) for name in _WAN_INPUTS.split()})
    flow.edit("set", long, "fps", fps)
    flow.edit(*(("link", long, "seconds", timers[0], 0) if timers else ("set", long, "seconds", seconds)))
    for slot in range(3):
        flow.edit("move", maker, slot, long, slot)
    for node in filter(None, (maker, flow.source(maker, "length"))):
        flow.edit("remove", node)


def set_length(
    flow: Workflow, maker: str | None, sampler: str, seconds: float, rate: Socket | None, fps: float
) -> None:
    """Makes the latent of the node `maker` last so long, and with it all before `sampler` that was as long as it."""
    if maker is None or (before := flow.known(maker, "length")) is None:
        flow.notes.append("Its length is that of the video that it loads, so set the length there.")
        return
    options, nodes = flow.options(maker, "length"), flow.before(sampler)
    step, least = options.get("step", 1), options.get("min", 1)
    frames = least + step * max(0, round((seconds * fps - least) / step))
    limits.at_most("The length in latents", frames // step, limits.LATENTS, "Ask for fewer seconds.")
    counts = {(node, name): flow.known(node, name) or 0 for node in sorted(nodes) for name in _COUNTS}
    fixed = flow.widgets_behind(*rate) if rate else []
    _keep_schedules(flow, nodes, maker, before)
    _solve(flow, (maker, "length"), frames, seconds, fixed)
    fixed += flow.widgets_behind(maker, "length")
    after = flow.value(maker, "length")
    for count, was in counts.items():
        if max(1, before - _KEYFRAMES - 1) < was <= before and flow.value(*count) == was and after != before:
            _solve(flow, count, after - before + was, seconds, fixed)
    _encode_less(flow, maker, seconds, fps)
