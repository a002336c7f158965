import pytest
import torch

import torch_npu
from helpers import assert_same
from operator_cases import CASES, attention, int4, ints, randn, to_double, to_int8, to_npu, unpack

HALF = torch.float16
CLOSE = {"atol": 3e-3, "rtol": 3e-3, "check_dtype": False}
HEADS = {"num_heads": 4, "num_key_value_heads": 2}
TRIANGLE = torch.ones(2048, 2048, dtype=torch.int8).triu(1)


def inputs(rows=5, keys=7):
    return [randn(2, heads, length, 16, dtype=HALF) for heads, length in ((4, rows), (2, keys), (2, keys))]


def infer(*tensors, input_layout="BNSD", **options):
    options = {**HEADS, "scale": 0.25, "input_layout": input_layout, **to_npu(options)}
    return torch_npu.npu_fused_infer_attention_score(*to_npu(tensors), **options)


def naive(*tensors, **options):
    return attention(*to_double(tensors), 0.25, **options)[0]


def arranged(x, layout):
    x = x.permute(["BNSD".index(letter) for letter in layout.replace("H", "ND")])
    return x.flatten(2) if "H" in layout else x


@pytest.mark.parametrize("layout", ["BSH", "BSND", "BNSD", "BNSD_BSND", "BSH_BNSD", "BSND_NBSD"])
def test_layouts_and_lse(layout):
    tensors, (source, *_, target) = inputs(), layout.split("_") * 2
    out, lse = infer(*(arranged(x, source) for x in tensors), input_layout=layout, softmax_lse_flag=True)
    expected, peak, total = attention(*to_double(tensors), 0.25)
    assert_same(out, arranged(expected, target), **CLOSE)
    assert_same(lse, peak + total.log(), **CLOSE)


@pytest.mark.parametrize("mode", [0, 1, 2, 3, 4])
def test_lengths_masks_and_bias(mode):
    (query, key, value), rows, keys = inputs(), [3, 5], [6, 4]
    mask, bias = torch.rand(2, 1, 6, 9) < 0.2, randn(1, 4, 5, 8, dtype=HALF)
    options = {"actual_seq_lengths": rows, "actual_seq_lengths_kv": keys, "pre_tokens": 2, "next_tokens": 1}
    out, _ = infer(
        query, key, value, atten_mask=TRIANGLE if mode > 1 else mask, pse_shift=bias, sparse_mode=mode, **options
    )
    i, j = torch.arange(5)[:, None], torch.arange(7)
    own_rows, own_keys = (torch.tensor(lengths).view(2, 1, 1, 1) for lengths in (rows, keys))
    ahead = j - i - (own_keys - own_rows) * (mode > 2)
    outside = (ahead < -2) | (ahead > 1)
    hidden = [mask[..., :5, :7] | outside, mask[..., :5, :7], ahead > 0, ahead > 0, outside][mode]
    hidden = hidden | (i >= own_rows) | (j >= own_keys)
    assert_same(out, naive(query, key, value, hidden=hidden, bias=bias[..., :7]), **CLOSE)


def paged(cache, table, form):
    """[2, heads, 32, width] scattered over pages of 16 tokens."""
    pages = torch.full((6, cache.shape[1], 16, cache.shape[3]), torch.nan, dtype=cache.dtype)
    pages[table[:, :2].flatten().long()] = torch.cat([part for entry in cache for part in entry[None].split(16, 2)])
    if form == 5:
        return pages.unflatten(3, (2, 8)).transpose(2, 3)
    return pages if form == 4 else pages.transpose(1, 2).flatten(2)


@pytest.mark.parametrize("form", [3, 4, 5])
@pytest.mark.parametrize("operator", ["fused", "packed", "incremental"])
def test_paged_keys(form, operator):
    query, key, value = inputs(1, 32)
    table, lengths = torch.tensor([[4, 1, -1], [0, 5, -1]], dtype=torch.int32), [20, 9]
    caches, options = (paged(key, table, form), paged(value, table, form)), {"block_table": table, "block_size": 16}
    if operator == "fused":
        out = infer(query, *caches, actual_seq_lengths_kv=lengths, atten_mask=TRIANGLE, sparse_mode=2, **options)[0]
    elif operator == "packed":
        options.update(actual_seq_lengths=[1, 2], actual_seq_lengths_kv=lengths, atten_mask=TRIANGLE, sparse_mode=3)
        out = infer(query[:, :, 0], *caches, input_layout="TND", **options)[0][:, :, None]
    else:
        options.update(HEADS, actual_seq_lengths=lengths, scale_value=0.25, input_layout="BNSD")
        out = torch_npu.npu_incre_flash_attention(*to_npu([query, *caches]), **to_npu(options))
    hidden = torch.arange(32) >= torch.tensor(lengths).view(2, 1, 1, 1)
    assert_same(out, naive(query, key, value, hidden=hidden), **CLOSE)


@pytest.mark.parametrize("layout", ["TND", "TND_NTD", "NTD_TND"])
def test_packed(layout):
    tensors = inputs()
    flat = [x.transpose(1, 2).flatten(0, 1).transpose(0, int(layout[0] == "N")) for x in tensors]
    options = {"actual_seq_lengths": [5, 10], "actual_seq_lengths_kv": [7, 14], "softmax_lse_flag": True}
    out, lse = infer(*flat, input_layout=layout, atten_mask=TRIANGLE, sparse_mode=3, **options)
    expected, peak, total = attention(*to_double(tensors), 0.25, torch.ones(5, 7).triu(3))
    assert_same(out.transpose(0, int(layout.endswith("NTD"))), expected.transpose(1, 2).flatten(0, 1), **CLOSE)
    assert_same(lse, (peak + total.log()).transpose(1, 2).flatten(0, 1), **CLOSE)


def test_left_padding_and_a_mask_for_each_sequence():
    tensors, mask = inputs(1), torch.rand(2, 7) < 0.2
    out, _ = infer(*tensors, actual_seq_lengths_kv=[3, 5], kv_padding_size=torch.tensor([1]), atten_mask=mask)
    outside = torch.tensor([[1, 1, 1, 0, 0, 0, 1], [1, 0, 0, 0, 0, 0, 1]]).bool()
    assert_same(out, naive(*tensors, hidden=(outside | mask)[:, None, None]), **CLOSE)


def test_rope_and_shared_prefix():
    (query, key, value), (query_rope, key_rope, _) = inputs(), inputs()
    out, _ = infer(query, key, value, query_rope=query_rope, key_rope=key_rope)
    assert_same(out, naive(torch.cat([query, query_rope], 3), torch.cat([key, key_rope], 3), value), **CLOSE)
    shared = randn(2, 1, 2, 4, 16, dtype=HALF)
    out, _ = infer(
        query, key, value, key_shared_prefix=shared[0], value_shared_prefix=shared[1], actual_shared_prefix_len=[3]
    )
    whole = [
        torch.cat([part[:, :, :3].expand(2, -1, -1, -1), own], 2)
        for part, own in zip(shared, (key, value), strict=True)
    ]
    assert_same(out, naive(query, *whole), **CLOSE)


@pytest.mark.parametrize(("shape", "mode"), [((), 0), ((2, 1, 16), 0), ((2, 7), 1)])
@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("make", [ints, int4])
def test_quantised_keys(shape, mode, separate, make):
    query, caches = inputs(1)[0], [make(2, 2, 7, 16) for _ in range(2)]
    scale, offset = randn(2, *shape, dtype=HALF) / 100, randn(2, *shape, dtype=HALF)
    options = {"antiquant_scale": scale, "antiquant_offset": offset, "antiquant_mode": mode}
    if separate:
        options = {
            f"{owner}_{name}": value if name == "antiquant_mode" else value[index][None]
            for index, owner in enumerate(("key", "value"))
            for name, value in options.items()
        }
    scale, offset = (x[:, :, None, :, None] if mode else x for x in (scale, offset))
    wanted = [(unpack(cache) + offset[index]) * scale[index] for index, cache in enumerate(caches)]
    assert_same(infer(query, *caches, **options)[0], naive(query, *wanted), **CLOSE)


def test_an_int8_result():
    tensors, scale, offset = inputs(), randn(4, 16) * 50, randn(4, 16)
    out, _ = infer(*tensors, quant_scale2=scale, quant_offset2=offset)
    assert_same(out, to_int8(naive(*tensors) * scale[:, None] + offset[:, None]))


def test_a_prompt_with_any_mask_is_causal_by_default():
    tensors, options = inputs(5, 5), {**HEADS, "scale_value": 0.25, "input_layout": "BNSD"}
    mask = torch.zeros(5, 5, dtype=torch.bool).npu()
    out = torch_npu.npu_prompt_flash_attention(*to_npu(tensors), atten_mask=mask, **options)
    assert_same(out, naive(*tensors, hidden=torch.ones(5, 5).triu(1)), **CLOSE)


def infer_v2(*tensors, input_layout="BNSD", **options):
    options = {"num_query_heads": 4, "num_key_value_heads": 2, "input_layout": input_layout, **to_npu(options)}
    return torch_npu.npu_fused_infer_attention_score_v2(*to_npu(tensors), softmax_scale=0.25, **options)[0]


def packed(*tensors):
    return [x.transpose(1, 2).flatten(0, 1) for x in tensors]


PACKED = {"input_layout": "TND", "actual_seq_qlen": [5, 10], "actual_seq_kvlen": [7, 14]}


def test_a_sink():
    tensors, sink = inputs(), randn(4, dtype=torch.bfloat16)
    out = infer_v2(*packed(*tensors), learnable_sink=sink, atten_mask=TRIANGLE, sparse_mode=3, **PACKED)
    assert_same(out, *packed(naive(*tensors, hidden=torch.ones(5, 7).triu(3), sink=sink.double())), **CLOSE)


def test_a_tree_mask():
    tensors, tree = inputs(), torch.rand(2, 5, 5) < 0.5
    expected = naive(*tensors, hidden=torch.nn.functional.pad(tree, (2, 0))[:, None])
    assert_same(infer_v2(*tensors, atten_mask=tree, sparse_mode=9), expected, **CLOSE)
    out = infer_v2(*packed(*tensors), atten_mask=tree.flatten(), sparse_mode=9, **PACKED)
    assert_same(out, *packed(expected), **CLOSE)


@pytest.mark.parametrize("mode", range(6))
def test_every_kind_of_scale_for_paged_keys(mode):
    query, caches = inputs(1)[0], ints(2, 2, 2, 32, 16)
    table, lengths = torch.tensor([[4, 1], [0, 5]], dtype=torch.int32), [20, 9]
    shape = [(1, 2, 1, 16), (2, 1, 32, 1), (1, 2, 1, 1), (2, 2, 32, 1), (2, 1, 32, 1), (2, 2, 32, 1)][mode]
    scales, offsets = randn(2, *shape) / 100, randn(2, *shape)
    options = {"block_table": table, "block_size": 16, "actual_seq_kvlen": lengths}
    for name, scale, offset in zip(("key", "value"), scales, offsets, strict=True):
        scale, offset = ((paged(x, table, 4) if mode > 3 else x).squeeze() for x in (scale, offset))
        options |= {f"dequant_scale_{name}": scale, f"dequant_offset_{name}": offset, f"{name}_quant_mode": mode}
    out = infer_v2(query, *(paged(cache.float(), table, 3).to(torch.int8) for cache in caches), **options)
    hidden = torch.arange(32) >= torch.tensor(lengths).view(2, 1, 1, 1)
    assert_same(out, naive(query, *((caches + offsets) * scales), hidden=hidden), **CLOSE)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("npu_fused_infer_attention_score", {**HEADS, "softmax_lse_flag": True}),
        ("npu_fused_infer_attention_score_v2", {"num_query_heads": 4, "num_key_value_heads": 2}),
    ],
)
def test_a_workspace_and_results_made_ahead(name, options):
    (query, key, value), options = to_npu(inputs()), {**options, "input_layout": "BNSD_BSND"}
    workspace = getattr(torch_npu, f"_{name}_get_max_workspace")(query, key, value, **options)
    out = getattr(torch_npu, f"_{name}_infer_output")(query, value, **options)
    getattr(torch_npu, name).out(query, key, value, workspace=workspace, out=out, **options)
    for made, expected in zip(out, getattr(torch_npu, name)(query, key, value, **options), strict=True):
        assert_same(made, expected.cpu())


def test_a_graph_takes_new_lengths():
    *args, _ = next(case for case in CASES if case.overload == "_npu_paged_attention").arguments()
    *given, lengths, out = to_npu(args)
    tensors, graph, shorter = to_npu(inputs()), torch.npu.NPUGraph(), torch.tensor([2, 1], dtype=torch.int32)
    workspace = torch_npu._npu_paged_attention_get_workspace(*given, lengths.cpu(), out)
    lengths = lengths.cpu()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        torch_npu._npu_paged_attention(*given, lengths, out, workspace=workspace)
        fused = infer_v2(*tensors)
    graph.update([{"context_lens": shorter, "actual_seq_kvlen": [2, 1]}])
    graph.replay()
    torch_npu._npu_paged_attention(*given, shorter, expected := torch.empty_like(out))
    assert_same(out, expected.cpu())
    assert_same(fused, infer_v2(*tensors, actual_seq_kvlen=[2, 1]).cpu())
