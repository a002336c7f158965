"""What the card rejects, and what drynpu does not compute, fails with the argument's name."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_npu
from drynpu.ascend.operators import FAIL_IN_BACKWARD
from drynpu.ops.families import OPERATORS
from operator_cases import CASES, ints, randn, to_npu

HALF = torch.float16
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
PACKED = {"input_layout": "TND", **dict.fromkeys(("query", "key", "value"), randn(6, 4, 8))}
PAGED = {"block_size": 6, "actual_seq_lengths_kv": [6], "block_table": torch.tensor([[0], [1]], dtype=torch.int32)}


def call_with(overload, changes):
    """The operator's first case, with some arguments changed."""
    case = next(case for case in CASES if case.overload == overload)
    *args, kwargs = case.arguments()
    args, kwargs = case.place(args, kwargs)
    given = {argument.name: value for argument, value in zip(case.op._schema.arguments, args, strict=False)}
    return case.function(**given | kwargs | to_npu(changes))


REJECTED = {
    "npu_rms_norm": [
        ({"self": randn(3, 8).double()}, "self must be float16, bfloat16 or float32, but got float64"),
        ({"gamma": randn(8, dtype=HALF)}, "gamma must be float32"),
        ({"gamma": None}, "161001.*got null for argument gamma"),
        ({"gamma": randn(1)}, r"unsupported gamma shape \[1\]: it must be \[8\]"),
    ],
    "npu_add_rms_norm": [({"x2": randn(1, 8)}, "x2 shape")],
    "npu_rotary_mul": [
        ({"rotary_mode": "quarter"}, "rotary_mode of npu_rotary_mul should be half or interleave"),
        ({"r1": randn(3, 8)}, "r1 should be 4 dimensional"),
        ({"r1": randn(1, 4, 1, 8)}, "r1 shape .* must broadcast"),
        ({"r1": randn(1, 3, 1, 1)}, "r1 must have the last dimension"),
    ],
    "npu_apply_rotary_pos_emb": [({"layout": "BNSD"}, "layout must be"), ({"cos": randn(1, 3, 1, 64)}, "cos shape")],
    "npu_swiglu": [({"self": randn(2, 3)}, "even size along dim"), ({"dim": 2}, "dim must be -2 to 1")],
    "npu_gelu": [({"approximate": "fast"}, "approximate must be")],
    "npu_scaled_masked_softmax": [({"mask": randn(4, 4)}, "mask must be bool")],
    "npu_cross_entropy_loss": [
        ({"target": torch.zeros(5, dtype=torch.int32)}, "target must be int64"),
        ({"target": torch.full([5], 6)}, r"target must hold values in \[0, 6\)"),
    ],
    "npu_apply_adam_w.out": [({"amsgrad": True}, "max_grad_norm must be given")],
    "npu_format_cast": [({"acl_format": 7}, "acl_format must be")],
    "npu_dtype_cast": [({"dtype": torch_npu.hifloat8}, "on this chip, but got hifloat8")],
    "npu_fusion_attention": [
        ({"atten_mask": randn(5, 6)}, "atten_mask must be bool or uint8"),
        ({"atten_mask": randn(2, 1, 2, 6) > 0}, "561103.*get unsupported atten_mask shape"),
        ({"atten_mask": randn(1, 4, 5, 6) > 0}, "unsupported atten_mask shape"),
        ({"atten_mask": randn(5, 6) > 0, "sparse_mode": 3}, r"atten_mask shape .* \[2048, 2048\]"),
        ({"atten_mask": ~TRIANGLE, "sparse_mode": 3}, "1 means masked out"),
        ({"atten_mask": TRIANGLE | torch.eye(2048).bool(), "sparse_mode": 2}, "1 above the diagonal"),
        ({"atten_mask": randn(2, 1, 5, 6) > 0, "sparse_mode": 5}, "prefix must have"),
        ({"input_layout": "BSND"}, "does not have head_num=4"),
        ({"input_layout": "BSH"}, "query should be 3 dimensional"),
        ({"input_layout": "BHSD"}, "input_layout should be"),
        ({"head_num": 0}, "head_num must > 0"),
        ({"keep_prob": 0.0}, "keep_prob"),
        ({"sparse_mode": 7}, "sparse_mode must be 0 to 6"),
        ({"key": randn(2, 3, 6, 8)}, "multiple of the 3 heads of key"),
        ({"value": randn(2, 2, 6, 8, dtype=HALF)}, "value must be float32"),
        ({"pse": randn(1, 1, 5, 6)}, "pse shape"),
        ({"keep_prob": 0.5, "dropout_mask": torch.ones(2, dtype=torch.uint8)}, "dropout_mask must hold"),
        (PACKED, "actual_seq_qlen and actual_seq_kvlen"),
        ({**PACKED, "actual_seq_qlen": [4, 2], "actual_seq_kvlen": [4, 6]}, "actual_seq_qlen must be running totals"),
    ],
    "npu_fusion_attention_v3": [({"actual_seq_qlen": torch.tensor([5])}, "actual_seq_qlen tensor must be on CPU")],
    "npu_fusion_attention_grad": [({"softmax_max": None}, "softmax_max must be given")],
    "npu_fused_infer_attention_score": [
        ({"query": randn(2, 4, 5, 8)}, "query must be float16 or bfloat16"),
        ({"num_key_value_heads": 0}, "does not have num_key_value_heads=4"),
        ({"sparse_mode": 3}, "atten_mask must be given"),
        ({"atten_mask": randn(5, 4) > 0}, "atten_mask shape"),
        ({"actual_seq_lengths_kv": [6, 12]}, "actual_seq_lengths_kv must hold"),
        ({**PAGED, "block_size": 128}, "block_size is 128"),
        ({**PAGED, "block_table": PAGED["block_table"] + 1}, "block_table must hold values"),
        ({**PAGED, "block_table": PAGED["block_table"].long()}, "block_table must be int32"),
        ({"antiquant_scale": randn(2, dtype=HALF)}, "antiquant_scale must be None"),
    ],
    "npu_incre_flash_attention": [({"query": randn(2, 4, 2, 8, dtype=HALF)}, "query must hold one token")],
    "npu_grouped_matmul": [
        ({"group_type": None}, "Requires manual passing group_type"),
        ({"group_list": torch.tensor([2, 0, 5])}, "group_list must hold running totals"),
        ({"group_list_type": 1}, "group_list must hold counts"),
        ({"group_list": torch.tensor([2, 7])}, "group_list has 2 entries"),
        ({"group_list": torch.tensor([2, 2, 7]).int()}, "group_list must be int64"),
        ({"weight": [randn(3, 5, 4)]}, "x has k=4, but weight has k=5"),
        ({"bias": [randn(5)]}, "bias shape"),
        ({"split_item": 4}, "Invalid value of split_item"),
    ],
    "npu_moe_token_unpermute": [({"probs": randn(5, 3)}, "sorted_indices shape")],
    "npu_moe_init_routing_v2": [({"expert_idx": torch.zeros(6, 2).long()}, "expert_idx must be int32")],
    "npu_moe_gating_top_k_softmax": [({"k": 7}, "k must be")],
    "npu_moe_finalize_routing": [({"drop_pad_mode": 1}, "expanded_permuted_rows should be 3 dimensional")],
    "npu_quantize": [({"dtype": torch.quint4x2}, "dtype must be"), ({"axis": 2}, "scales shape")],
    "npu_dynamic_block_quant": [({"x": randn(2, 8)}, "x must be"), ({"col_block_size": 64}, "col_block_size")],
    "npu_dynamic_quant": [({"input": randn(2, 8)}, "input must be"), ({"dst_type": torch.float8_e5m2}, "dst_type")],
    "npu_quant_matmul": [
        ({"scale": randn(1, dtype=HALF)}, "scale must be float32, bfloat16, int64 or uint64"),
        ({"pertoken_scale": randn(3, 1), "output_dtype": HALF}, "pertoken_scale should be 1 dimensional"),
        ({"x1": ints(8)}, "x1 dim num should be 2 ~ 6"),
        ({"group_sizes": [0, 32]}, "group_sizes only support input with three elements"),
        ({"x1_dtype": torch_npu.hifloat8}, "x1_dtype must be int8 on this chip"),
    ],
    "npu_weight_quant_batchmatmul": [
        ({"antiquant_group_size": 0}, "antiquant_scale shape"),
        ({"x": randn(64, dtype=HALF)}, "x shape do not support dim num less than 2"),
        ({"x": randn(2, 8, dtype=HALF)}, "The k of x and weight should be equal"),
        ({"quant_offset": randn(1)}, "quant_offset cannot exist in isolation"),
    ],
    "npu_convert_weight_to_int4pack": [({"weight": ints(2, 12).int()}, "multiple of 8")],
    "npu_fused_infer_attention_score_v2": [
        ({"num_query_heads": 2}, "does not have num_query_heads=2"),
        ({"actual_seq_kvlen": [6, 12]}, "actual_seq_kvlen must hold"),
        ({"dequant_scale_key": randn(1)}, "dequant_scale_key must be None"),
        ({"key": ints(2, 2, 6, 8), "value": ints(2, 2, 6, 8)}, "dequant_scale_key must be given"),
        ({"sparse_mode": 9, "atten_mask": TRIANGLE[None]}, "atten_mask shape"),
        ({"learnable_sink": randn(4)}, "learnable_sink must be"),
        ({"out_dtype": torch.float8_e5m2}, "out_dtype must be"),
    ],
    "npu_attention_update": [({"lse": [randn(5)]}, "as many tensors"), ({"lse": [randn(5, 1)] * 3}, "lse shape")],
    "_npu_paged_attention": [
        ({"context_lens": torch.tensor([6, 3]).int()}, "context_lens tensor must be on CPU"),
        ({"block_table": torch.tensor([[3, 5], [4, 0]]).int()}, "block_table must hold values"),
        ({"out": randn(2, 4, 16, dtype=HALF)}, "PagedAttentionOperation setup failed! unsupported out shape"),
    ],
    "_npu_flash_attention": [({"mask": randn(4, 4, dtype=HALF)}, "mask must cover"), ({"num_kv_heads": 1}, "1 heads")],
    "npu_scatter_pa_kv_cache": [
        ({"cache_mode": "Norm"}, "for cache_mode 'PA_NZ', the default"),
        ({"slot_mapping": torch.tensor([0, 1, 2, 12])}, r"slot_mapping must hold values in \[0, 12\)"),
        ({"key_cache": randn(3, 4, 4, 16)}, "key_cache must be float16"),
    ],
    "_npu_reshape_and_cache": [({"slot_indices": torch.arange(4)}, "slot_indices must be int32")],
    "npu_scatter_nd_update": [
        ({"indices": torch.full((2, 2, 2), 4)}, r"indices must hold values in \[0, 4\)"),
        ({"updates": randn(4, 6)}, "updates shape"),
    ],
    "npu_kv_rmsnorm_rope_cache_v2": [
        ({"kv": randn(2, 3, 192, dtype=HALF)}, "4D tensor expected for input kv"),
        ({"index": torch.arange(6).int()}, "index must be int64"),
        ({"cos": randn(1, 1, 3, 64, dtype=HALF)}, "561002.*cos or sin shape is invalid"),
        ({"c_kv_scale": randn(128)}, "ckv_cache must be int8"),
    ],
    "npu_interleave_rope": [({"x": randn(2, 3, 4, 64)}, "x must be"), ({"cos": randn(4, 64, dtype=HALF)}, "cos shape")],
    "npu_mrope": [
        ({"rotary_mode": "interleaved"}, "rotary_mode only support half or interleave"),
        ({"positions": torch.zeros(3, 3).long(), "mrope_section": [4, 4, 4]}, "sum to 16"),
        ({"positions": torch.tensor([0, 1, 9])}, "positions must hold values"),
    ],
    "_npu_rotary_embedding": [({"head_size": 64}, "cos_sin_cache must be head_size=64 wide")],
    "npu_top_k_top_p": [({"p": None, "k": None}, "p or k"), ({"k": torch.ones(4).long()}, "k must be int32")],
    "npu_moe_gating_top_k": [
        ({"bias": randn(12, dtype=HALF)}, "The dtype of x and bias should be same"),
        ({"group_count": 6}, "k must be from 1 to the 2 experts"),
        ({"input_ids": torch.arange(4)}, "both provided or both omitted"),
    ],
    "npu_transpose_batchmatmul": [({"perm_y": [0, 1, 2]}, "perm_y should be"), ({"bias": randn(32)}, "bias must be")],
    "npu_add_rms_norm_quant": [({"axis": 0}, "axis only support -1"), ({"scales1": randn(16)}, "scales1 shape")],
    "npu_add_rms_norm_dynamic_quant": [({"output_mask": [False, False]}, "at least one of y1 and y2")],
    "npu_dequant_swiglu_quant": [
        ({"group_index": torch.tensor([2, 5, 6])}, "group_index must hold counts"),
        ({"clamp_limit": 0.0}, "clamp_limit should be positive finite"),
    ],
    "npu_recurrent_gated_delta_rule": [
        ({"scale": None}, "scale cannot be empty"),
        ({"num_accepted_tokens": torch.tensor([2, 1, 1]).int()}, "num_accepted_tokens must be"),
    ],
    "npu_chunk_gated_delta_rule": [
        ({"beta": None}, "beta cannot be empty"),
        ({"actual_seq_lengths": torch.tensor([3, 73]).int()}, "lengths that sum to the 73 tokens"),
    ],
}
REFUSED = [
    ("npu_fusion_attention", "padding_mask", randn(1)),
    ("npu_cross_entropy_loss", "return_zloss", True),
    ("npu_fused_infer_attention_score", "query", ints(2, 4, 5, 8)),
    ("npu_grouped_matmul", "activation_input", [randn(1)]),
    ("npu_moe_token_permute", "padded_mode", True),
    ("npu_moe_init_routing_v2", "quant_mode", 2),
    ("npu_dynamic_quant", "quant_mode", "perchannel"),
    ("npu_quant_matmul", "y_scale", randn(1)),
    ("npu_fused_infer_attention_score_v2", "quant_scale_p", randn(1)),
    ("npu_scatter_pa_kv_cache", "compress_lens", ints(4, 2).int()),
    ("npu_kv_rmsnorm_rope_cache", "c_kv_offset", randn(512)),
    ("npu_moe_gating_top_k", "renorm", 1),
    ("npu_dequant_swiglu_quant", "round_mode", 2),
]


@pytest.mark.parametrize(("overload", "changes", "message"), [(op, *row) for op in REJECTED for row in REJECTED[op]])
def test_rejected(overload, changes, message):
    with pytest.raises(RuntimeError, match=f"^{OPERATORS[overload].name}: .*{message}"):
        call_with(overload, changes)


@pytest.mark.parametrize(("overload", "name", "value"), REFUSED)
def test_refused(overload, name, value):
    with pytest.raises(NotImplementedError, match=f"{name}.* not implemented in drynpu"):
        call_with(overload, {name: value})


@pytest.mark.parametrize("place", ["cpu", "npu:1"])
def test_another_device(place):
    with pytest.raises(RuntimeError, match=f"same device.*gamma is on {place}"):
        torch_npu.npu_rms_norm(randn(2, 8).npu(), randn(8).to(place))


def test_adamw_needs_its_state():
    with pytest.raises(RuntimeError, match=r"out=\(var, m, v\)"):
        torch_npu.npu_apply_adam_w(*[0.5] * 7, randn(2).npu(), None, False, False)


def first_result(operator):
    *args, kwargs = to_npu(next(case for case in CASES if case.overload == operator).arguments())
    return tree_leaves(getattr(torch_npu, operator)(args[0].requires_grad_(), *args[1:], **kwargs))[0], args[0]


def test_without_a_backward_there_is_a_warning_and_no_gradient():
    result, x = first_result("npu_gemma_rms_norm")
    with pytest.warns(UserWarning, match="npu_gemma_rms_norm: an autograd kernel was not registered"):
        result.sum().backward()
    assert result.is_npu and x.grad is None


@pytest.mark.parametrize("operator", FAIL_IN_BACKWARD)
def test_some_raise_instead(operator):
    result, _ = first_result(operator)
    with pytest.raises(RuntimeError, match=f"derivative for npu::{operator} is not implemented"):
        result.sum().backward()


def test_bad_arguments_also_fail_when_traced():
    with pytest.raises(RuntimeError, match="gamma shape"):
        torch_npu.npu_rms_norm(torch.empty(2, 8, device="meta"), torch.empty(4, device="meta"))
