"""Puts the pack's samplers in the place of stock ones, and has the last one decode and stream the video."""

from dataclasses import dataclass

from sparsp_core.errors import InputError
from sparsp_core.ui.lengthen.workflow import Socket, Workflow, graph_of

STOCK = ("KSampler", "KSamplerAdvanced", "SamplerCustom", "SamplerCustomAdvanced")
_DECODERS = ("VAEDecode", "VAEDecodeTiled", "SparSPVAEDecode")
_SOUND_DECODERS = {"LTXVAudioVAEDecode": "audio_vae", "VAEDecodeAudio": "vae"}
_DONE_BY_THE_SAMPLER = {"LTXVSeparateAVLatent": "av_latent", "LTXVCropGuides": "latent", "TrimVideoLatent": "samples"}
_OF_BOTH_EXPERTS = ("steps", "sampler_name", "scheduler", "positive", "negative")


@dataclass(frozen=True)
class Stage:
    """One or two stock samplers, and the new one with the slot of its VIDEO."""

    stock: tuple[str, ...]
    node: str
    video_slot: int


def _own(node: str, names: str) -> dict[str, Socket]:
    return {name: (node, name) for name in names.split()}


def _same(flow: Workflow, first: Socket, second: Socket) -> bool:
    alike = flow.inputs(first[0]).get(first[1]) == flow.inputs(second[0]).get(second[1])
    return alike or flow.known(*first) == flow.known(*second) is not None


def _ends(flow: Workflow, node: str) -> bool:
    last, steps = flow.known(node, "end_at_step"), flow.known(node, "steps")
    return _same(flow, (node, "end_at_step"), (node, "steps")) or (last or 0) >= (steps or 10_000)


def _advanced(flow: Workflow, first: str, second: str | None) -> str:
    """KSamplerAdvanced, alone or with the one that takes over its noisy latents."""
    faults = {
        "adds no noise": flow.known(first, "add_noise") != "enable",
        "does not start at step 0": flow.known(first, "start_at_step") != 0,
        "does not lead to the last step": not _ends(flow, second or first),
    }
    if second:
        handed_on = flow.known(first, "return_with_leftover_noise") == "enable" and flow.readers(first) == [second]
        goes_on = _same(flow, (first, "end_at_step"), (second, "start_at_step"))
        faults |= {f"has other {name}": not _same(flow, (first, name), (second, name)) for name in _OF_BOTH_EXPERTS}
        faults["does not just hand its noisy latents to the next sampler"] = not (
            handed_on
            and goes_on
            and flow.known(second, "add_noise") == "disable"
            and graph_of(first) == graph_of(second)
        )
    if fault := next((text for text, holds in faults.items() if holds), None):
        raise InputError(f"{flow.name(first)} {fault}, and one SparSP Sampler cannot do the same.")
    copied = _own(first, f"model latent_image cfg {' '.join(_OF_BOTH_EXPERTS)}") | {"seed": (first, "noise_seed")}
    if second:
        copied |= {"low_noise_model": (second, "model"), "switch_step": (first, "end_at_step")}
        copied |= {"low_noise_cfg": (second, "cfg")}
    return flow.add("SparSPSampler", second or first, **copied)


def _custom(flow: Workflow, node: str) -> str:
    if flow.kind(node) == "SamplerCustomAdvanced":
        return flow.add("SparSPSamplerCustomAdvanced", node, **_own(node, "noise guider sampler sigmas latent_image"))
    noisy = flow.known(node, "add_noise") is not False
    noise = flow.add("RandomNoise", node, **_own(node, "noise_seed")) if noisy else flow.add("DisableNoise", node)
    guider = flow.add("CFGGuider", node, **_own(node, "model positive negative cfg"))
    made = flow.add("SparSPSamplerCustomAdvanced", node, **_own(node, "sampler sigmas latent_image"))
    flow.edit("link", made, "noise", noise, 0)
    flow.edit("link", made, "guider", guider, 0)
    return made


def replace(flow: Workflow, samplers: list[str]) -> Stage:
    """Replaces samplers that each work on the latents of the one before, and returns the last stage."""
    first, *rest = samplers
    kind, stock = flow.kind(first), tuple(samplers[:1])
    if kind == "KSamplerAdvanced":
        paired = rest and flow.kind(rest[0]) == kind and flow.source(rest[0], "latent_image") == first
        stock += (rest.pop(0),) if paired else ()
        made = _advanced(flow, first, stock[1] if paired else None)
    elif kind == "KSampler":
        made = flow.add("SparSPSampler", first, **_own(first, " ".join(flow.inputs(first))))
    else:
        made = _custom(flow, first)
    latents = 1 if kind.startswith("KSampler") else 2
    for slot in range(latents):
        flow.edit("move", stock[-1], slot, made, slot)
    for node in reversed(stock):
        flow.edit("remove", node)
    return replace(flow, rest) if rest else Stage(stock, made, latents)


def _way_back(flow: Workflow, decoder: str | None, sampler: str) -> list[str]:
    """A decoder and the nodes between it and the sampler, or nothing if one does what the sampler would not."""
    way, node = [decoder or ""], decoder and flow.source(decoder, "samples")
    while node and flow.kind(node) in _DONE_BY_THE_SAMPLER:
        way.append(node)
        node = flow.source(node, _DONE_BY_THE_SAMPLER[flow.kind(node)])
    return way if node == sampler and all(graph_of(each) == graph_of(sampler) for each in way) else []


def stream(flow: Workflow, stage: Stage) -> None:
    """Has the sampler make the VIDEO, if nothing else happens between it and Create Video. Save Video stays."""
    sampler = stage.stock[-1]
    for maker in flow.after(sampler):
        if flow.kind(maker) != "CreateVideo" or graph_of(maker) != graph_of(sampler):
            continue
        pictures, sound = flow.source(maker, "images"), flow.source(maker, "audio")
        seen = _way_back(flow, pictures, sampler) if pictures and flow.kind(pictures) in _DECODERS else []
        heard = _way_back(flow, sound, sampler) if sound and flow.kind(sound) in _SOUND_DECODERS else []
        if seen and (heard or not sound):
            break
    else:
        flow.notes.append(
            "Further nodes work on its frames or add sound, so they stay, and need RAM for all the frames. "
            "The sampler shows drafts."
        )
        return
    flow.copy(stage.node, vae=(seen[0], "vae"), fps=(maker, "fps"))
    for node in heard[:1]:
        flow.copy(stage.node, audio_vae=(node, _SOUND_DECODERS[flow.kind(node)]))
    for node in seen:
        flow.copy(stage.node, trim_latents=(node, "trim_amount"))
    flow.edit("set", stage.node, "save_output", False)
    flow.edit("move", maker, 0, stage.node, stage.video_slot)
    for node in sorted({maker, *seen, *heard}, key=lambda each: (-len(flow.before(each)), each)):
        flow.edit("remove", node)
