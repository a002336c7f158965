"""What the vendor's adapter refuses or changes by itself, before a kernel runs, and its Python patches."""

from drynpu.ascend.rule import Rule

_PARAMETER = "ERR01001 OPS invalid parameter"
_TYPE = "ERR01002 OPS invalid type"
_KERNELS = "Ascend/op-plugin, each operator's file in op_plugin/ops/opapi"
_ALLOCATOR = "Ascend/pytorch, NPUAllocatorConfig.cpp"
_ATTENTION = "Ascend/op-plugin, ScaledDotProductAttentionKernelNpuOpApi.cpp"

ADAPTER_RULES = (
    Rule(
        "contiguous-result", "error", "source", "Ascend/pytorch, OpPreparation.cpp and TensorShape.cpp",
        "a view relies on the strides of a result, which is contiguous on the card whatever its inputs",
        "The card's results are contiguous, where the CPU's follow their inputs: use reshape.",
        "view size is not compatible with input tensor's size and stride. Use .reshape(...) instead.", _PARAMETER,
    ),
    Rule(
        "sdpa-causal-mask", "error", "source", _ATTENTION, "attention got both a mask and is_causal",
        "Fold the causal triangle into the mask, and leave is_causal off.", "{detail}",
    ),
    Rule(
        "sdpa-fused-limit", "error", "report", f"{_ATTENTION}; opendatalab/MinerU 2791",
        "attention goes to the fused kernel, which refuses it: {detail}",
        "Give the mask two dimensions or more, and pad the query's and the key's heads to the value's width.",
        "{detail}",
    ),
    Rule(
        "sdpa-broadcast", "note", "docs", "Ascend/op-plugin, the page of npu_fusion_attention",
        "attention goes to the fused kernel with unequal {detail}, which the vendor's docs do not allow",
        "Expand the inputs first.",
    ),
    Rule(
        "adapter-dtype", "error", "source", _KERNELS, "{operator}: {detail}",
        "Convert to the dtype that is named or to float32, or do this step on the CPU.", "", _TYPE,
    ),
    Rule(
        "adapter-argument", "error", "source", _KERNELS, "{operator}: {detail}",
        "Change the argument, or do this step on the CPU.", "", _PARAMETER,
    ),
    Rule(
        "foreach-dtype", "error", "source", _KERNELS, "{operator}: {detail}",
        "Use float32, or go tensor by tensor: give an optimizer foreach=False.", "", _TYPE,
    ),
    Rule(
        "fused-sgd", "error", "source", "Ascend/op-plugin, FusedSgdKernelNpuOpApi.cpp", "fused SGD: {detail}",
        "Leave fused=True out.",
    ),
    Rule(
        "other-chip-operator", "error", "source", _KERNELS, "{detail}", "Dequantise, and multiply in bfloat16.", "",
        _PARAMETER,
    ),
    Rule(
        "nz-weight", "error", "report", "vllm-project/vllm-ascend 10287 and 16292",
        "a weight in the NZ format has a dimension of 1: {detail}", "Keep such a weight in the ND format.",
        "{operator}: NPU function error: call aclnnMatmulWeightNz failed, error code is 161002\n"
        "AclNN_Parameter_Error(EZ1001): Not support mat2 n = 1 or k = 1 when format is FRACTAL_NZ ({detail}).",
        "ERR00100 PTA call acl api failed",
    ),
    Rule(
        "legacy-save", "error", "source", "Ascend/pytorch, NPUBridge.cpp and test_serialization.py",
        "an npu tensor is saved in the format from before zip files",
        "Leave _use_new_zipfile_serialization on, or move the tensors to the CPU.",
        "The npu storage desc is unavailable: the tensor's storage is not an NPUStorageImpl.",
    ),
    Rule(
        "pickled-tensor", "note", "inferred", "Ascend/pytorch, NPUBridge.cpp; torch's storage.py",
        "an npu tensor is pickled, which goes through the legacy format that the card refuses",
        "Move the tensor to the CPU first, or use torch.save.",
    ),
    Rule(
        "allocator-option", "error", "source", _ALLOCATOR, "{detail}", "Correct PYTORCH_NPU_ALLOC_CONF.",
        error=ValueError,
    ),
    Rule(
        "allocator-value", "error", "source", _ALLOCATOR, "{detail}", "Correct PYTORCH_NPU_ALLOC_CONF.", "",
        "ERR01003 OPS invalid value",
    ),
    Rule(
        "stream-priority", "error", "source", "Ascend/pytorch, csrc/npu/Stream.cpp", "{detail}",
        "Do not ask: the card's streams have no priority to read.", "", "ERR00007 PTA feature not supported",
    ),
    Rule(
        "external-stream", "error", "source", "Ascend/pytorch, NPUStream.cpp",
        "External NPU stream is not supported in {operator}.", "Use a torch.npu.Stream here.",
    ),
    Rule(
        "external-event-wait", "error", "source", "Ascend/pytorch, NPUEvent.cpp",
        "External event: A single record operation cannot be associated with multiple wait operations.",
        "Record the event again before the next wait.",
    ),
    Rule(
        "vendor-signature", "error", "source", "Ascend/pytorch, the functions that replace torch's at import",
        "{operator}: {detail}", "Call it as the vendor's version is called.", error=TypeError,
    ),
    Rule(
        "scaler-fused-optimizer", "error", "source", "Ascend/pytorch, npu/amp/grad_scaler.py",
        "the vendor's GradScaler passes grad_scaler to the fused {operator}, which does not take it",
        'Leave fused=True out. With the Trainer and fp16=True, pass optim="adamw_torch".',
        "{operator}.step() got an unexpected keyword argument 'grad_scaler'", error=TypeError,
    ),
    Rule(
        "level-3-cann", "error", "source", "Ascend/pytorch, NPUFunctions.cpp",
        "deterministic level 3 needs CANN 9.2.0, and this is {detail}", "Use level 2, or a newer release.",
        "'torch_npu.npu.set_deterministic_level(3)' requires CANN runtime and operator packages that support batch "
        "consistency (current={detail}).",
    ),
    Rule(
        "fused-adamw-scale", "note", "source", "Ascend/op-plugin, FusedAdamWKernelNpuOpApi.cpp",
        "on the card fused AdamW ignores a scaler's scale and overflow, so it applies a step that overflowed",
        "Leave fused=True out under a GradScaler.",
    ),
    Rule(
        "pool-indices", "note", "source", "Ascend/op-plugin, MaxPool2dWithIndicesKernelNpuOpApi.cpp",
        "on the card the indices of {operator} are an int8 mask of another shape",
        "Call torch.npu.use_compatible_impl(True) first.",
    ),
    Rule(
        "packed-sequence", "note", "source", "Ascend/op-plugin, the kernels that pack and pad sequences",
        "on the card {detail}", "Do not rely on the packed data's layout, and pad the result yourself.",
    ),
    Rule(
        "silent-host-fallback", "note", "source", _KERNELS, "{operator} runs on the host{detail}, with no notice",
        "It works, slowly: keep it out of hot loops.",
    ),
    Rule(
        "level-2-reach", "note", "docs", "Ascend/op-plugin, the page of set_deterministic_level",
        "on the card level 2 affects torch.mm alone, and here every matrix product",
        "Use level 3 if other products have to be invariant too.",
    ),
    Rule(
        "level-unguarded", "note", "source", "Ascend/pytorch, utils/_dynamo.py",
        "the deterministic level changed between calls of a compiled function, which the card does not compile again",
        'Set the level once, or compile with options={"npu_backend": "ascendc"}.',
    ),
    Rule(
        "inductor-needs-triton", "note", "source", "Ascend/pytorch, _inductor; the wheel's requirements",
        "on the card torch.compile's default backend needs triton-ascend, which torch_npu does not install",
        "Install triton-ascend there, or choose another backend.",
    ),
    Rule(
        "host-fallback-generator", "error", "inferred",
        "Ascend/pytorch, VariableFallbackKernel.cpp: torch's fallback passes the generator on as it is",
        "{operator} runs on the host, and got an npu generator", "Pass a host generator, or none.",
        "Expected a 'cpu' device type for generator but found 'npu'",
    ),
)  # fmt: skip
