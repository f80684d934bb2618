"""The workflows that make films of several shots."""

from typing import Any

from scripts.workflows.parts import loader, minimax_h3_files, prompt_pair
from scripts.workflows.sheet import Sheet
from scripts.workflows.streamed import sampler, wan22_files, wan_length
from scripts.workflows.with_sound import h3_sampler
from testkit.graph import Output

_HOW = "An edit samples only the shots that it changes. To redo a range, mark it under the player."


def _shot(s: Sheet, number: int, made: dict[str, Output], join: str, previous: Output | None = None) -> Output:
    given = {"positive": made["positive"], "latent": made["latent_image"], "previous": previous}
    return s.add("SparSPShot", f"Shot {number}", **given, join=join, seed=number)


def toy_film(s: Sheet) -> None:
    s.note = f"**A toy film that needs no download**: a shot, a cut, and a shot that continues.\n\n{_HOW}"
    s.group("Models")
    model = loader(s, "UNETLoader", "unet_name", "sparsp_toy_wan")
    vae, shots = loader(s, "VAELoader", "vae_name", "sparsp_toy_vae"), None

    def prompt(number: int, **scene: str) -> Output:
        return s.add("SparSPToyPrompt", f"Prompt {number}", **scene)

    s.group("First shot")
    first = prompt(1)
    made = wan_length(s, {"positive": first, "negative": first[1]}, vae, width=64, height=64, seconds=3)
    for number, (join, direction) in enumerate((("cut", "down"), ("continue", "left")), 2):
        s.group("Later shots")
        own = made | {"positive": prompt(number, colour="blue", direction=direction)}
        shots = _shot(s, number, own, join, shots)
    sampler(s, "cpu,cpu", model=model, **made, steps=20, cfg=1.0, shots=shots)


def wan22_film(s: Sheet) -> None:
    s.note = f"**A film from Wan 2.2 14B**, in which each shot starts from an image.\n\n{_HOW}"
    s.folding = True
    experts, clip, vae = wan22_files(s)
    s.folding = False
    prompts, each = prompt_pair(s, clip, "The subject turns towards the camera."), []
    for number in (1, 2):
        s.group(f"Shot {number}")
        if number > 1:
            prompts = prompts | {
                "positive": s.add("CLIPTextEncode", "Prompt 2", clip=clip, text="The camera pulls back.")
            }
        image = s.add("LoadImage", f"Image {number}", image="example.png")
        each.append(wan_length(s, prompts, vae, width=640, height=640, seconds=5, start_image=image))
    s.group("Devices")
    shots = _shot(s, 2, each[1], "cut")
    s.folding = True
    sampler(s, model=experts[0], low_noise_model=experts[1], **each[0], steps=4, cfg=1.0, shots=shots)


def minimax_h3_film(s: Sheet) -> None:
    s.note = f"**A film from MiniMax H3**, with sound.\n\n{_HOW} Needs ComfyUI 0.33 or newer."
    s.folding = True
    model, clip, vae, audio_vae = minimax_h3_files(s)
    s.folding = False

    def made(number: int, prompt: str) -> Output:
        s.group(f"Shot {number}")
        size: dict[str, Any] = {"width": 864, "height": 480, "length": 124}
        return s.add("MiniMaxH3ImageToVideo", f"Prompt {number}", clip=clip, vae=vae, prompt=prompt, **size)

    first, shots = made(1, "A small sailing boat crosses a misty lake at dawn. Birds call."), None
    later = (
        ("cut", "Close on a sailor's hands, hauling a rope. It creaks."),
        ("continue", "The camera tilts up to the sail."),
    )
    for number, (join, prompt) in enumerate(later, 2):
        own = made(number, prompt)
        shots = _shot(s, number, {"positive": own, "latent_image": own[1]}, join, shots)
    h3_sampler(s, first, model=model, vae=vae, audio_vae=audio_vae, shots=shots)
