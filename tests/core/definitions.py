"""The sparse patterns, slowly and token by token, as docs/contributing/attention.md defines them."""

import itertools
import math

import torch


def radial_pairs(queries, keys, area, decay, sink):
    """Whether each query may see each key, for tokens numbered in raster order."""
    allowed = torch.zeros(len(queries), len(keys), dtype=torch.bool)
    for i, j in itertools.product((queries // area).unique().tolist(), (keys // area).unique().tolist()):
        rows, columns, d = queries // area == i, keys // area == j, abs(i - j)
        if d <= 1 or (sink and j == 0):
            allowed |= rows[:, None] & columns
            continue
        r = 2 ** (math.floor(math.log2(area)) - math.floor(math.log2(d)))
        if r >= 128 or d % (128 / r) == 0:
            allowed |= rows[:, None] & columns & ((queries[:, None] % area - keys % area).abs() <= max(128, decay * r))
    return allowed


def radial(query_tiles, key_tiles, area, decay, sink):
    """[query tiles, key tiles], from lists of each tile's tokens."""
    mask = torch.eye(len(query_tiles), len(key_tiles), dtype=torch.bool)
    for (a, queries), (b, keys) in itertools.product(enumerate(query_tiles), enumerate(key_tiles)):
        pairs = radial_pairs(queries, keys, area, decay, sink)
        for i, j in itertools.product((queries // area).unique(), (keys // area).unique()):
            counts = pairs[queries // area == i][:, keys // area == j].sum(0)
            mask[a, b] |= (counts > min(len(queries), area) / 3).sum() > 0.6 * (counts > 0).sum()
    return mask


def morton(grid):
    def code(cell):
        return int("".join(bit for bits in zip(*(f"{n:016b}" for n in cell), strict=True) for bit in bits), 2)

    cells = list(itertools.product(*map(range, grid)))
    return torch.tensor(sorted(range(len(cells)), key=lambda index: code(cells[index])))


def _means(x, tiles):
    return torch.stack([x[:, tile].mean(1) for tile in tiles], 1)


def _unlike(x, tiles, threshold):
    units = [torch.nn.functional.normalize(x[:, tile], dim=2) for tile in tiles]
    return torch.stack([(unit @ unit.mT).mean((1, 2)) < threshold for unit in units], 1)


def choose(pattern, grid, q, k, v, cached_tiles=()):
    """The allowed pairs [heads, queries, keys], and the scores and values of any pooled tokens."""
    order = morton(grid) if pattern.name == "sol" else torch.arange(math.prod(grid))
    query_tiles = order.split(64 if pattern.name == "sol" else 128)
    key_tiles = [*order.split(128 if pattern.name == "radial" else 64), *cached_tiles]
    pooled_scores, pooled_values = q[:, :, :0], v[:, :0]
    q_means, k_means = _means(q, query_tiles), _means(k, key_tiles)
    if pattern.name == "dense":
        chosen = torch.ones(len(q), len(query_tiles), len(key_tiles), dtype=torch.bool)
    elif pattern.name == "radial":
        chosen = radial(query_tiles, key_tiles, grid[1] * grid[2], pattern.decay, pattern.sink).expand(len(q), -1, -1)
    elif pattern.name == "sparge":
        places = (q_means @ k_means.mT).softmax(2).argsort(2, descending=True).argsort(2)
        chosen = places < math.ceil(pattern.keep * len(key_tiles))
        chosen |= (
            _unlike(q, query_tiles, pattern.likeness)[:, :, None] | _unlike(k, key_tiles, pattern.likeness)[:, None]
        )
    else:
        centre = k_means.mean(1, keepdim=True)
        scores = q_means @ (k_means - centre).mT
        bar = pattern.tau * (q_means**2 * ((k_means - centre) ** 2).mean(1, keepdim=True)).sum(2, keepdim=True).sqrt()
        chosen = (scores > bar) | ((torch.arange(len(query_tiles))[:, None] - torch.arange(len(key_tiles))).abs() <= 1)
        lengths = torch.tensor([float(len(tile)) for tile in key_tiles])
        logits = (scores / q.shape[2] ** 0.5 + lengths.log()).masked_fill(chosen, -math.inf)
        pooled_scores, pooled_values = q.new_empty(*q.shape[:2], len(key_tiles)), _means(v, key_tiles)
        for a, tile in enumerate(query_tiles):  # adding q . centre to these is the same as centring the exact keys
            pooled_scores[:, tile] = logits[:, a, None] + q[:, tile] @ centre.mT / q.shape[2] ** 0.5
    allowed = torch.zeros(len(q), q.shape[1], k.shape[1], dtype=torch.bool)
    for (a, queries), (b, keys) in itertools.product(enumerate(query_tiles), enumerate(key_tiles)):
        allowed[:, queries[:, None], keys] = chosen[:, a, b, None, None]
    return allowed, pooled_scores, pooled_values


def attention(pattern, grid, q, k, v, cached_tiles=(), shared=None):
    """`shared` has the keys, values and biases of tokens that every query sees."""
    allowed, more_scores, more_values = choose(pattern, grid, q, k, v, cached_tiles)
    scores = [(q @ k.mT / q.shape[2] ** 0.5).masked_fill(~allowed, -math.inf), more_scores]
    values = [v, more_values]
    if shared is not None:
        scores.append(q @ shared[0].mT / q.shape[2] ** 0.5 + shared[2])
        values.append(shared[1])
    return torch.cat(scores, 2).softmax(2) @ torch.cat(values, 1)


def sol_attn_whole(q, k, v, tau, sink_blocks=(0, 0), key_bias=None, block_len=None):
    """What comfy-kitchen 0.2.39 documents, for hosts that lack it. Tensors are [1, tokens, heads, width]."""
    assert q.shape == k.shape
    return sol_attn(q, k, v, tau, sink_blocks, key_bias, block_len)


def sol_attn(q, k, v, tau, sink_blocks=(0, 0), key_bias=None, block_len=None, q_offset=0):
    """Later versions take fewer queries than keys."""
    assert q.shape == k.shape or block_len is None
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    query_blocks, key_blocks = (torch.arange(x.shape[1]).split(64) for x in (q, k))
    if block_len is not None:
        query_blocks = key_blocks = [block[:length] for block, length in zip(key_blocks, block_len, strict=True)]
    k = k - _means(k, key_blocks).mean(1, keepdim=True)
    k_means, out, scale = _means(k, key_blocks), torch.full_like(q, math.nan), q.shape[2] ** -0.5
    values, lengths = torch.cat([v, _means(v, key_blocks)], 1), torch.tensor([len(block) for block in key_blocks])
    for index, rows in enumerate(query_blocks):
        mean = q[:, rows].mean(1, keepdim=True)
        rough = mean @ k_means.mT
        exact = rough > tau * (mean**2 @ (k_means**2).mean(1, keepdim=True).mT).sqrt()
        exact |= (torch.arange(len(key_blocks)) - index - q_offset // 64).abs() <= 1
        exact[..., slice(*sink_blocks)] = True
        seen = torch.zeros(len(q), 1, k.shape[1], dtype=torch.bool)
        seen[..., torch.cat(key_blocks)] = exact.repeat_interleave(lengths, 2)
        fine = (q[:, rows] @ k.mT * scale + (0 if key_bias is None else key_bias)).masked_fill(~seen, -math.inf)
        rough = (rough * scale + lengths.log()).masked_fill(exact, -math.inf).expand(-1, len(rows), -1)
        out[:, rows] = torch.cat([fine, rough], 2).softmax(2) @ values
    return out.transpose(0, 1)[None]
