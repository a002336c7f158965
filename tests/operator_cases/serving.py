"""Positions, attention and sampling, as a server calls them."""

import math

import torch

from operator_cases.caches import halves_of_pairs
from operator_cases.common import BFLOAT, HALF, Case, attention, qkv, randn, rotary


def mrope(positions, query, key, table, head_size, mrope_section=None, rotary_mode="half", cache_mode="default"):
    half = table.shape[1] // 2
    if positions.dim() == 1 or not mrope_section:
        positions, rows = positions.view(1, -1), [0] * half
    elif cache_mode == "default":
        rows = [row for row, count in enumerate(mrope_section) for _ in range(count)]
    else:
        rows = [at % 3 if at < 3 * mrope_section[1] else 0 for at in range(half)]
    cos, sin = (
        torch.stack([table[positions[row], start + at] for at, row in enumerate(rows)], 1)[:, None]
        for start in (0, half)
    )
    cos, sin = (x.repeat(1, 1, 2) if rotary_mode == "half" else x.repeat_interleave(2, 2) for x in (cos, sin))

    def turned(x):
        heads = x.reshape(len(cos), -1, head_size)
        return torch.cat([rotary(heads[..., : 2 * half], cos, sin, rotary_mode), heads[..., 2 * half :]], 2).view(
            x.shape
        )

    return turned(query), turned(key)


def mrope_case(label, **options):
    rows = [len(options["mrope_section"])] if "mrope_section" in options else []

    def arguments():
        return torch.randint(9, (*rows, 3)), randn(3, 96), randn(3, 48), randn(9, 32), 48, options

    return Case("npu_mrope", arguments, mrope, label)


def rotary_in_place(label, neox, *tokens):
    def arguments():
        query, key = randn(*tokens, 64, dtype=HALF), randn(*tokens, 32, dtype=HALF)
        return torch.randint(9, tokens), query, key, 32, randn(9, 32, dtype=HALF), neox, {}

    def naive(positions, query, key, head_size, table, _):
        return mrope(positions, query, key, table, head_size, rotary_mode="half" if neox else "interleave")

    return Case("_npu_rotary_embedding", arguments, naive, label, writes=(1, 2))


def top_k_top_p(logits, p=None, k=None):
    out = torch.full_like(logits, -math.inf)
    for row, values in enumerate(logits):
        kept = values.argsort(descending=True)[: None if k is None else k[row]]
        before = values[kept].softmax(0).cumsum(0) - values[kept].softmax(0)
        kept = kept if p is None else kept[(before < p[row]) | (before == 0)]
        out[row, kept] = values[kept]
    return out


def merge(lse, parts, _):
    total = sum(each.exp() for each in lse)
    return sum(part * (each.exp() / total)[:, None] for each, part in zip(lse, parts, strict=True)), total.log()


def by_head(tokens):
    return tokens.transpose(0, 1)[None]


def paged(query, key_cache, value_cache, kv_heads, heads, scale, table, lengths, _):
    rows = []
    for own, pages, length in zip(query, table, lengths, strict=True):
        key, value = (
            torch.stack([cache[pages[at // 4], at % 4] for at in range(length)]) for cache in (key_cache, value_cache)
        )
        rows.append(attention(by_head(own[None]), by_head(key), by_head(value), scale)[0][0, :, 0])
    return torch.stack(rows)


def paged_arguments():
    query, key, value, out = (
        randn(*shape, dtype=HALF) for shape in ((2, 4, 16), (5, 4, 2, 16), (5, 4, 2, 8), (2, 4, 8))
    )
    return query, key, value, 2, 4, 0.3, torch.tensor([[3, 1], [4, -1]]).int(), torch.tensor([6, 3]).int(), out, {}


def packed(query, key, value, *rest):
    *mask, lengths, scale, _, _, out = rest
    results = []
    for entry, tensors in enumerate(
        zip(*(x.view(8, -1, 16).split(lengths.tolist()) for x in (query, key, value)), strict=True)
    ):
        length = len(tensors[0])
        own = (mask[0] if mask[0].dim() == 2 else mask[0][entry])[:length, :length] if mask else torch.zeros(())
        results.append(attention(*map(by_head, tensors), scale, own == 1, own)[0][0].transpose(0, 1))
    return torch.cat(results).view(out.shape)


def packed_case(overload, label, dtype, mask, flat=False):
    def arguments():
        query, key, value, out = (randn(8, heads, 16, dtype=dtype).flatten(1, 1 + flat) for heads in (4, 2, 2, 4))
        return query, key, value, *(x.to(dtype) for x in mask), torch.tensor([5, 3]).int(), 0.3, 4, 2, out, {}

    return Case(overload, arguments, packed, label, writes=(7 + len(mask),))


def v2_arguments(**extra):
    options = {"num_query_heads": 4, "num_key_value_heads": 2, "input_layout": "BNSD", "softmax_scale": 0.3}
    return *qkv(5, HALF), options | extra | {"return_softmax_lse": True}


def v2(query, key, value, **_):
    out, peak, total = attention(query, key, value, 0.3)
    return out, peak + total.log()


TOP_K, TOP_P = torch.tensor([1, 7, 30, 40], dtype=torch.int32), torch.tensor([0.9, 0.5, 0.0, 1.0])
ADDED = torch.linspace(-3, 0, 36).view(6, 6) + torch.full((6, 6), -math.inf).triu(1)
CASES = [
    *(
        Case(
            "npu_interleave_rope",
            lambda rows=rows: (randn(2, 3, 4, 64, dtype=HALF), *randn(2, 2, 1, rows, 64, dtype=HALF), {}),
            halves_of_pairs,
            f"{rows} angles",
        )
        for rows in (4, 1)
    ),
    mrope_case("plain", rotary_mode="interleave"),
    mrope_case("three sections", mrope_section=[4, 6, 6]),
    mrope_case("four sections", mrope_section=[2, 6, 4, 4]),
    mrope_case("woven sections", mrope_section=[8, 4, 4], cache_mode="interleave"),
    rotary_in_place("halves", True, 5),
    rotary_in_place("pairs", False, 2, 3),
    Case("npu_top_k_top_p", lambda: (randn(4, 40), TOP_P, TOP_K, {}), top_k_top_p),
    Case("npu_top_k_top_p", lambda: (randn(4, 40), TOP_P, {}), top_k_top_p, "p"),
    Case("npu_top_k_top_p", lambda: (randn(4, 40), {"k": TOP_K}), top_k_top_p, "k"),
    Case("npu_attention_update", lambda: (list(randn(3, 5) * 9), list(randn(3, 5, 8)), 1, {}), merge),
    Case(
        "npu_attention_update",
        lambda: ([randn(5), torch.full([5], -math.inf)], list(randn(2, 5, 8, dtype=BFLOAT)), 0, {}),
        lambda _, parts, __: parts[0],
        "a part without keys",
    ),
    Case("_npu_paged_attention", paged_arguments, paged, writes=(8,)),
    packed_case("_npu_flash_attention", "added", HALF, [ADDED]),
    packed_case(
        "_npu_flash_attention", "flags", BFLOAT, [torch.stack([torch.ones(5, 5).triu(n) for n in (1, 2)])], True
    ),
    packed_case("_npu_flash_attention_unpad", "", HALF, []),
    Case("npu_fused_infer_attention_score_v2", v2_arguments, v2),
    Case(
        "npu_fused_infer_attention_score_v2.out",
        lambda: v2_arguments(out=[randn(2, 4, 5, 8, dtype=HALF), randn(2, 4, 5, 1)]),
        v2,
    ),
]
