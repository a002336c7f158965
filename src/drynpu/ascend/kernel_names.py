"""The kernel that each fused operator calls on a 910B, which its errors name. From Ascend/op-plugin."""

ACL_FAILED = "ERR00100 PTA call acl api failed"  # the line that ends such an error

# Any other operator's is its own name in camel case, without a suffix that only tells its forms apart.
_ACLNN = {
    "add_layer_norm_backward": "AddLayerNormGrad",
    "add_rms_norm_dynamic_quant": "AddRmsNormDynamicQuantV2",
    "add_rms_norm_quant": "AddRmsNormQuantV2",
    "apply_rotary_pos_emb": "ApplyRotaryPosEmbV2",
    "cross_entropy_loss_backward": "CrossEntropyLossGrad",
    "dynamic_quant": "DynamicQuantV2",
    "fused_infer_attention_score": "FusedInferAttentionScoreV3",
    "fused_infer_attention_score_v2": "FusedInferAttentionScoreV4",
    "fusion_attention": "FlashAttentionScore",
    "fusion_attention_grad": "FlashAttentionScoreGrad",
    "geglu": "GeGluV3",
    "geglu_grad": "GeGluV3Backward",
    "gelu": "GeluV2",
    "gelu_backward": "GeluBackwardV2",
    "grouped_matmul": "GroupedMatmulV5",
    "incre_flash_attention": "IncreFlashAttentionV4",
    "kv_rmsnorm_rope_cache": "KvRmsNormRopeCache",
    "kv_rmsnorm_rope_cache_v2": "KvRmsNormRopeCache",
    "moe_finalize_routing": "MoeFinalizeRoutingV2",
    "moe_init_routing_v2": "MoeInitRoutingV3",
    "moe_token_permute_grad_v2": "MoeTokenPermuteGrad",
    "mrope": "RopeWithSinCosCacheV2",
    "prompt_flash_attention": "PromptFlashAttentionV3",
    "quant_matmul": "QuantMatmulV5",
    "rms_norm_backward": "RmsNormGrad",
    "rotary_mul": "RotaryPositionEmbedding",
    "rotary_mul_backward": "RotaryPositionEmbeddingGrad",
    "swiglu": "SwiGlu",
    "swiglu_backward": "SwiGluGrad",
    "top_k_top_p": "ApplyTopKTopP",
    "trans_quant_param": "TransQuantParamV2",
    "transpose_batchmatmul": "TransposeBatchMatMul",
    "weight_quant_batchmatmul": "WeightQuantBatchMatmulV2",
    "all_gather_base_mm": "AllGatherMatmul",
    "mm_reduce_scatter_base": "MatmulReduceScatter",
}
_ATB = {
    "flash_attention": "SelfAttention",
    "flash_attention_unpad": "SelfAttention",
    "paged_attention": "PagedAttention",
    "reshape_and_cache": "ReshapeCache",
    "rotary_embedding": "Rope",
}
_WITHOUT = ("convert_weight_to_int4pack", "dtype_cast", "format_cast", "empty_with_format", "dropout_gen_mask")
_SUFFIXES = ("_get_max_workspace", "_get_workspace", "_infer_output", "_functional", "_v3", "_")


def failure_text(operator: str, error_code: int, said: str) -> str:
    """How the card says that this operator's kernel has turned a call down. ATB's have no code, and give no reason."""
    name = operator.removeprefix("_").removeprefix("npu_")
    for suffix in _SUFFIXES:
        name = name.removesuffix(suffix)
    if name in _ATB:
        return f"{_ATB[name]}Operation setup failed! "
    if name in _WITHOUT or not error_code:
        return ""
    kernel = _ACLNN.get(name, name.title().replace("_", ""))
    return f"NPU function error: call aclnn{kernel} failed, error code is {error_code}. {said}"
