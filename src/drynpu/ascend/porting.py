"""What a program written for CUDA has to change. `drynpu scan` finds it in source, and a run where it happens."""

from __future__ import annotations

import re

from drynpu.ascend.rule import Rule

_TRANSFER = "Ascend/pytorch, contrib/transfer_to_npu.py"
_CURRENT = "torch.accelerator.current_accelerator()"

PORTING_RULES = (
    Rule(
        "cuda-device", "note", "source", _TRANSFER,
        "{detail} names a CUDA device", f'Use the device of a tensor that you have, {_CURRENT}, or "npu".',
    ),
    Rule(
        "cuda-or-cpu", "note", "source", _TRANSFER,
        "the choice is between CUDA and the CPU alone, so an NPU stays idle",
        f'Add "npu" if torch.npu.is_available(), or ask {_CURRENT}.',
    ),
    Rule(
        "cuda-test", "note", "source", _TRANSFER,
        "{detail} does not count an NPU",
        'Test device.type != "cpu", or device.type in ("cuda", "npu"), if the NPU is to do the same.',
    ),
    Rule(
        "cuda-api", "note", "source", _TRANSFER,
        "{detail} is CUDA's, and does not reach an NPU",
        "Use torch.accelerator, torch.get_device_module(device) or torch.npu; for nvtx, torch.npu.mstx.",
    ),
    Rule(
        "cuda-capability", "note", "source", "Ascend/pytorch, npu/__init__.py",
        "{detail} asks for a compute capability, which an NPU lacks",
        "Drop the check, or set TORCH_NPU_DEVICE_CAPABILITY.",
    ),
    Rule(
        "cuda-setting", "note", "source", _TRANSFER,
        "{detail} has no effect on an NPU",
        "Keep it to a CUDA branch. The NPU's own are torch.npu.matmul.allow_hf32 and torch.npu.conv.allow_hf32.",
    ),
    Rule(
        "cuda-variable", "note", "docs", "Ascend/pytorch, the list of environment variables",
        "{detail} is not read on an NPU",
        "Its own are ASCEND_RT_VISIBLE_DEVICES, ASCEND_LAUNCH_BLOCKING, PYTORCH_NPU_ALLOC_CONF and HCCL_*.",
    ),
    Rule(
        "cuda-package", "note", "inferred", "each package's own requirements",
        "{detail} needs CUDA",
        "Import it only where there is CUDA, and use a fused operator of torch_npu, or plain torch, on an NPU.",
    ),
    Rule(
        "nccl-backend", "note", "source", _TRANSFER,
        "NCCL does not serve an NPU", 'Use "hccl", or torch.distributed.get_default_backend_for_device(device).',
    ),
    Rule(
        "gloo-on-npu", "error", "source", "pytorch/pytorch, ProcessGroup.hpp; torch_npu adds no gloo for the npu",
        "a gloo group was given npu tensors",
        'Start the group with "hccl"; in Lightning, DDPStrategy(process_group_backend="hccl").',
        "No backend type associated with device type npu", has_result=False,
    ),
    Rule(
        "data-parallel", "note", "docs", "Ascend/pytorch, the native API tables",
        "DataParallel is not supported on an NPU", "Use DistributedDataParallel, with one process for each card.",
    ),
    Rule(
        "transfer-too-late", "note", "source", _TRANSFER,
        "{detail} was imported before the transfer, and is not converted", "Import transfer_to_npu first.",
    ),
    Rule(
        "transfer-renames-file", "note", "source", _TRANSFER,
        'the transfer turns "cuda" into "npu" in the file name {detail}', "Give the file as a Path, or by keyword.",
    ),
    Rule(
        "unknown-npu-name", "note", "source", "the names in Ascend/pytorch and Ascend/op-plugin",
        "the vendor's torch_npu has no {detail}", "Correct its spelling, or test for it with hasattr.",
    ),
)  # fmt: skip

# CUDA's variables, each with the start of the NPU's.
_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "ASCEND_RT_VISIBLE_DEVICES",
    "CUDA_LAUNCH_BLOCKING": "ASCEND_LAUNCH_BLOCKING",
    "CUDA_DEVICE_ORDER": "ASCEND_RT_VISIBLE_DEVICES",
    "PYTORCH_CUDA_ALLOC_CONF": "PYTORCH_NPU_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "PYTORCH_NO_NPU_MEMORY_CACHING",
    "CUBLAS_WORKSPACE_CONFIG": "HCCL_DETERMINISTIC",
}
_OF_NCCL = re.compile(r"(TORCH_)?NCCL_[A-Z0-9_]+")

CUDA_PACKAGES = frozenset(
    """
    apex awq awq_ext auto_gptq bitsandbytes causal_conv1d cuda cudf cudnn cuml cupy deep_ep deep_gemm eetq exllama
    exllamav2 fbgemm_gpu flash_attn flash_attn_2_cuda flash_attn_3 flash_attn_interface flash_mla flashinfer mamba_ssm
    natten numba.cuda nvdiffrast nvidia nvtx pycuda pynvml sageattention spconv tensorrt tensorrt_llm tinycudann
    torch_tensorrt transformer_engine triton xformers torch.utils.cpp_extension.CUDAExtension
    """.split()  # noqa: SIM905
)


def npu_variable_for(name: str) -> str | None:
    """For a variable of CUDA's, how the name of the NPU's own starts."""
    return "HCCL_" if _OF_NCCL.fullmatch(name) else _VARIABLES.get(name)
