"""DualParal's modes, stated plainly for one process and the Euler sampler. It shares no code with the pack.

The feature cache is as published: keys are kept before RoPE, and given the positions after the window's own.
"""

import contextlib
import itertools

import torch


@contextlib.contextmanager
def _feature_cache(network, read, write, own):
    """Attend also to `read`, and fill `write` with the keys and values of the tokens `own`."""
    from comfy.ldm.flux.math import apply_rope1

    def attention(layer, module):
        def forward(x, freqs, transformer_options):
            q, k, v = (
                t.unflatten(2, (-1, 128)) for t in (module.norm_q(module.q(x)), module.norm_k(module.k(x)), module.v(x))
            )
            write[layer] = k[:, own], v[:, own]
            if read:
                k, v = torch.cat([k, read[layer][0]], 1), torch.cat([v, read[layer][1]], 1)
            height, width = write["cells"]
            positions = network.rope_encode(k.shape[1] // (height * width // 4), height, width, dtype=torch.float32)
            q, k = apply_rope1(q, freqs), apply_rope1(k, positions)
            weights = torch.einsum("bqhd,bkhd->bhqk", q, k).div(128**0.5).softmax(-1)
            return module.o(torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2))

        return forward

    for layer, block in enumerate(network.blocks):
        block.self_attn.forward = attention(layer, block.self_attn)
    try:
        yield
    finally:
        for block in network.blocks:
            del block.self_attn.forward


@torch.inference_mode()
def sample(steps, texts, noise, mode, block, context, lookahead=0, anchor=False, pictures=None):
    """`steps` has a MODEL, a cfg and two sigmas for each step. `pictures(latents, finished)` gives I2V's channels."""
    total, area = noise.shape[2], noise.shape[3] * noise.shape[4] // 4
    cuts = [0, *range(block + context, total, block), total]
    owned = [list(range(a, b)) for a, b in itertools.pairwise(cuts)]
    states = [noise * steps[0][2]] + [torch.full_like(noise, torch.nan) for _ in steps]  # after each number of steps
    caches = {}

    def take_step(b, s):
        model, cfg, sigma, next_sigma = steps[s]
        before = list(range(cuts[b] - context, cuts[b])) if b else []
        anchored = [0] if anchor and b else []
        if mode == "chain":
            start = sigma * noise[:, :, anchored + before] + (1 - sigma) * states[-1][:, :, anchored + before]
        else:
            start = torch.cat([states[s][:, :, anchored], states[s + (mode == "paper")][:, :, before]], 2)
        x, skip = torch.cat([start, states[s][:, :, owned[b]]], 2), start.shape[2]
        if pictures:
            x = torch.cat([x, pictures(anchored + before + owned[b], states[-1][:, :, anchored + before])], 1)
        velocities = []
        for branch, text in enumerate(texts):
            read = caches.get((b + 1, s - 1, branch)) if lookahead and steps[s - 1][0] is model else None
            write = caches[b, s, branch] = {"cells": noise.shape[3:]}
            network = model.model.diffusion_model
            with _feature_cache(network, read, write, slice(skip * area, (skip + lookahead) * area)):
                velocities.append(
                    network(x, 1000 * sigma.expand(len(x)), text.expand(len(x), -1, -1), transformer_options={})[
                        :, :, skip:
                    ]
                )
        velocity = velocities[1] + cfg * (velocities[0] - velocities[1])
        states[s + 1][:, :, owned[b]] = states[s][:, :, owned[b]] + (next_sigma - sigma) * velocity

    pairs = [(b, s) for b in range(len(owned)) for s in range(len(steps))]
    for b, s in pairs if mode == "chain" else sorted(pairs, key=lambda pair: (sum(pair), -pair[0])):
        take_step(b, s)  # each round, one block joins the queue and all take a step, the noisiest first
    return steps[0][0].model.process_latent_out(states[-1])
