"""The plain definitions of the patterns as an attention override, for a stock model in one process."""

import math

import torch

from tests.core import definitions


def override(pattern, grid, text_last):
    video = math.prod(grid)

    def attention(stock, q, k, v, heads, mask=None, skip_reshape=False, **more):
        length = q.shape[-2]
        if length < video or k.shape[-2] != length:
            return stock(q, k, v, heads, mask=mask, skip_reshape=skip_reshape, **more)
        device, (q, k, v) = q.device, (x.cpu() for x in (q, k, v))
        q, k, v = (x[0] if skip_reshape else x[0].unflatten(1, (heads, -1)).transpose(0, 1) for x in (q, k, v))
        own = slice(video) if text_last else slice(length - video, None)
        scores = q @ k.mT / q.shape[-1] ** 0.5 + (0 if mask is None else mask.flatten().cpu())
        allowed, pooled_scores, pooled_values = definitions.choose(pattern, grid, q[:, own], k[:, own], v[:, own])
        scores[:, own, own] = scores[:, own, own].masked_fill(~allowed, -math.inf)
        extra = torch.full((heads, length, pooled_values.shape[1]), -math.inf)
        extra[:, own] = pooled_scores
        out = torch.cat([scores, extra], 2).softmax(2) @ torch.cat([v, pooled_values], 1)
        return out.transpose(0, 1).flatten(1)[None].to(device)

    return attention
