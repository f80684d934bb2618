"""Has the form of ComfyUI's Block Sparse Attention on H3, whose kernel needs a card.

Its result depends on all that a split could get wrong: the whole length, the tokens' order and positions, the gate, and
what each head kept from the step before.
"""

import torch


class Settings:
    def __init__(self, vsa=False, least=40, across_heads=False):
        self.vsa, self.least, self.across_heads = vsa, least, across_heads
        self.reset()

    def reset(self):
        self.means = {}


def _attend(module, x, rope_freqs, options, patch, index):
    q, k, v = module.qkv_proj(x).unflatten(1, (3, module.heads, module.head_dim)).permute(1, 2, 0, 3)
    q, k = q * module.q_norm.weight + rope_freqs.flatten(2)[:, :, :1], k * module.k_norm.weight
    key = (index, len(x), tuple(options["uuids"]))
    earlier, patch.means[key] = patch.means.get(key, 0), v.mean(1, keepdim=True)
    out = torch.nn.functional.scaled_dot_product_attention(q, k[:, ::3], v[:, ::3]) + earlier
    out = (out + patch.across_heads * out.mean(0)).transpose(0, 1).flatten(1)
    return module.out_proj(out + module.to_gate_compress(x).roll(1, 0) if patch.vsa else out)


def _is_eligible(module, x, options, patch):
    return module.head_dim == 128 and len(x) >= patch.least and options["sigmas"][0] < 0.999


def make_h3_block_patch(block, index, patch):
    def attention(h, rope_freqs=None, transformer_options=None):
        return _attend(block.attn, h, rope_freqs, transformer_options, patch, index)

    def block_patch(args, extra):
        dense = not _is_eligible(block.attn, args["img"], args["transformer_options"], patch)
        return extra["original_block"](args if dense else args | {"attention": attention})

    return block_patch
