"""What the vendor's adapter refuses or changes by itself, before a kernel runs."""

from drynpu.ascend.rule import Rule

_PARAMETER = "ERR01001 OPS invalid parameter"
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
        "host-fallback-generator", "error", "inferred",
        "Ascend/pytorch, VariableFallbackKernel.cpp: torch's fallback passes the generator on as it is",
        "{operator} runs on the host, and got an npu generator", "Pass a host generator, or none.",
        "Expected a 'cpu' device type for generator but found 'npu'",
    ),
)  # fmt: skip
