"""Train ComfyUI's own Wan transformer and Wan VAE, at toy size, on the generated clips."""

import random
from pathlib import Path

import comfy.latent_formats
import comfy.ldm.wan.model
import comfy.ldm.wan.vae
import comfy.ops
import safetensors.torch
import torch
from torch.nn.functional import l1_loss, mse_loss

from scripts.toy.guide import Guide
from scripts.toy.optimiser import train
from sparsp_core import toy
from testkit.toy_clips import SIZE, Scene, render, to_latents


def _save(module: torch.nn.Module, path: Path) -> None:
    safetensors.torch.save_file({key: value.half().contiguous() for key, value in module.state_dict().items()}, path)


@torch.no_grad()
def _initialise(module: torch.nn.Module, zeroed: tuple[str, ...]) -> None:
    """ComfyUI leaves weights uninitialised. Residual branches, named by `zeroed`, start silent."""
    for name, parameter in module.named_parameters():
        if name.endswith(("bias", "modulation", *zeroed)):
            parameter.zero_()
        elif parameter.ndim == 1 or name.endswith("gamma"):
            parameter.fill_(1)
        elif parameter.ndim == 5:
            # Starting with no view of the past lets short training clips carry over to long ones.
            parameter.zero_()
            parameter[:, :, -1].normal_(std=parameter[0, :, -1].numel() ** -0.5)
        else:
            parameter.normal_(std=parameter[0].numel() ** -0.5)


def _prompt(scene: Scene, *, looks: bool = True) -> torch.Tensor:
    keep = 0.0 if random.random() < 0.08 else 0.93
    words = (scene.colour, scene.shape, scene.direction) if looks else (toy.ANY, toy.ANY, scene.direction)
    return toy.embed(*(word if random.random() < keep else toy.ANY for word in words))


def _pictures(clip: torch.Tensor) -> torch.Tensor:
    """Wan's 20 image channels for a clip: a mask, then the latents of its known frames with grey for the rest."""
    known = torch.zeros(clip.shape[1], dtype=torch.bool)
    known[: random.choice((0, 1, 1, 1, 1, 1, 5, 9))] = True
    known[-1] |= random.random() < 0.15
    latents = to_latents(clip * known[:, None, None])
    mask = torch.cat([known[:1].expand(3), known]).view(-1, 4).T.float()
    return torch.cat([mask[:, :, None, None].expand(-1, -1, *latents.shape[2:]), latents])


def _transformer(channels: int) -> torch.nn.Module:
    model: torch.nn.Module = comfy.ldm.wan.model.WanModel(
        in_dim=channels,
        dim=128,
        ffn_dim=384,
        num_heads=1,
        num_layers=5,
        dtype=torch.float32,
        operations=comfy.ops.disable_weight_init,
    )
    return model


def _fit(model: torch.nn.Module, minutes: float, path: Path, *, pictures: bool, fresh: bool) -> None:
    def loss_at(progress: float) -> torch.Tensor:
        # Motion is found far sooner in short clips; the full length comes later.
        latents = random.randint(3, min(21, (5 if fresh else 11) + int(28 * progress)))
        scenes = [Scene.draw() for _ in range(round(84 / latents))]
        clips = [render(scene, latents) for scene in scenes]
        clean = torch.stack([to_latents(clip) for clip in clips])
        noise = torch.randn_like(clean)
        # A clip's path is decided at very high noise, so most of the training goes there.
        sigma = torch.sigmoid(1.3 + 1.4 * torch.randn(len(scenes)))
        noisy = torch.lerp(clean, noise, sigma.view(-1, 1, 1, 1, 1))
        if pictures:
            noisy = torch.cat([noisy, torch.stack([_pictures(clip) for clip in clips])], 1)
        prompts = torch.cat([_prompt(scene, looks=not pictures or random.random() < 0.3) for scene in scenes])
        if not fresh or progress > 0.25:
            return mse_loss(model(noisy, sigma * 1000, prompts, transformer_options={}), noise - clean)
        guide = Guide(latents, [toy.WORDS[word] for word in prompts[:, 2].argmax(1)])
        predicted = model(noisy, sigma * 1000, prompts, transformer_options={"optimized_attention_override": guide})
        return mse_loss(predicted, noise - clean) + 0.05 * (1 - progress / 0.25) * guide.loss

    matrices = [p for name, p in model.named_parameters() if name.startswith("blocks") and p.ndim == 2]
    train(model, matrices, loss_at, minutes, 2.5e-3 if fresh else 1.5e-3, lambda: _save(model, path))


def train_text_to_video(minutes: float, path: Path, resume: bool) -> None:
    model = _transformer(16)
    _initialise(model, ("head.head.weight", "time_projection.1.weight", "cross_attn.o.weight"))
    for name, weight in model.state_dict().items():
        if name == "text_embedding.0.weight":
            weight.zero_()[:, : len(toy.WORDS)].normal_()
        elif name == "time_embedding.2.weight":
            weight.mul_(0.2)
        elif name.startswith("blocks") and name.endswith("modulation"):
            weight[:, (2, 5)] = 0.3  # the gates of attention and of the feed-forward network
    if resume:
        model.load_state_dict(safetensors.torch.load_file(path))
    _fit(model, minutes, path, pictures=False, fresh=not resume)


def train_image_to_video(minutes: float, path: Path, resume: bool) -> None:
    """Fine-tune the text-to-video toy, as Wan's image-to-video models were made."""
    weights = safetensors.torch.load_file(toy.MODEL_FILE)
    first = "patch_embedding.weight"
    weights[first] = torch.nn.functional.pad(weights[first], (0, 0, 0, 0, 0, 0, 0, 20))
    model = _transformer(36)
    model.load_state_dict(safetensors.torch.load_file(path) if resume else weights)
    _fit(model, minutes, path, pictures=True, fresh=False)


def train_vae(minutes: float, path: Path, resume: bool) -> None:
    vae = comfy.ldm.wan.vae.WanVAE(dim=8, z_dim=16, temperal_downsample=[False, True, True])
    _initialise(vae, ("residual.6.weight", "proj.weight", "head.2.weight"))
    if resume:
        vae.load_state_dict(safetensors.torch.load_file(path))
    latent_format = comfy.latent_formats.Wan21()

    def loss_at(progress: float) -> torch.Tensor:
        size, latents = random.choice([(32, 3), (32, 3), (32, 4), (40, 2), (32, 6), (SIZE, 2)])
        clips: list[torch.Tensor] = []
        while len(clips) < 2:
            clip = render(Scene.draw(), latents)[..., :size, :size]
            if clip.max() > 0:  # the crop shows the shape
                clips.append(clip)
        encoding = random.random() < 0.25
        if encoding and random.random() < 0.5:
            clips[0][:, random.choice((1, 1, 5)) :] = 0  # image-to-video conditioning is padded with grey
        pixels, code = torch.stack(clips), torch.stack([to_latents(clip) for clip in clips])
        if encoding:
            return mse_loss(latent_format.process_in(vae.encode(pixels)), code)
        decoded = vae.decode(latent_format.process_out(code + 0.15 * random.random() * torch.randn_like(code)))
        return l1_loss(decoded, pixels) + 2 * mse_loss(decoded, pixels)

    matrices = [p for name, p in vae.named_parameters() if p.ndim > 3 and name.endswith("weight")]
    train(vae, matrices, loss_at, minutes, 3e-3, lambda: _save(vae, path))
