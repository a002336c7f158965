"""Operators that the vendor documents or tests only for chips outside the simulated family."""

_OPERATORS = {
    "the Ascend 950": """
        npu_add_quant_matmul_ npu_alltoallv_quant_gmm npu_dynamic_dual_level_mx_quant npu_fused_causal_conv1d
        npu_grouped_dynamic_block_quant npu_masked_causal_conv1d npu_mhc_post npu_mhc_pre npu_mhc_sinkhorn
        npu_transpose_quant_batchmatmul npu_add_rms_norm_dynamic_mx_quant npu_anti_mx_quant
        npu_dynamic_block_mx_quant npu_dynamic_mx_quant npu_dynamic_mx_quant_with_dual_axis
        npu_grouped_dynamic_mx_quant npu_rms_norm_dynamic_mx_quant npu_swiglu_mx_quant
        npu_swiglu_mx_quant_with_dual_axis
    """,
    "the Atlas A3": """
        npu_all_to_all_matmul npu_alltoallv_gmm npu_attention_to_ffn npu_ffn_to_attention npu_gmm_alltoallv
        npu_matmul_all_to_all npu_moe_distribute_combine_add_rms_norm npu_moe_update_expert
    """,
}

OTHER_CHIPS = {name: chip for chip, names in _OPERATORS.items() for name in names.split()}
