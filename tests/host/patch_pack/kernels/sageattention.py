"""Stands in for SageAttention, which needs a card. Its scale is another, so a run without it shows."""

import torch


def sageattn(q, k, v, tensor_layout="HND", **_):
    if tensor_layout == "NHD":
        return sageattn(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=0.5)
