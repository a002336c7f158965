"""What the vendor's `transfer_to_npu` converts. The transfer applies these lists, and `drynpu scan` reads them.

From Ascend/pytorch, torch_npu/contrib/transfer_to_npu.py.
"""

from __future__ import annotations

from functools import cache

from drynpu.ascend.names import vendor_exports

# Functions whose CUDA devices become the npu, by their owner.
DEVICE_ARGUMENTS = {
    "torch": """
        arange as_tensor bartlett_window blackman_window empty empty_like empty_quantized empty_strided eye from_file
        frombuffer full full_like get_device_module hamming_window hann_window kaiser_window linspace load logspace
        normal ones ones_like rand rand_like randint randint_like randn randn_like randperm range scalar_tensor
        set_default_device sparse_compressed_tensor sparse_coo_tensor sparse_csr_tensor tensor tril_indices
        triu_indices zeros zeros_like _cudnn_init_dropout_state _empty_affine_quantized
        _empty_per_channel_affine_quantized _pin_memory _sparse_coo_tensor_unsafe _sparse_csr_tensor_unsafe
    """,
    "torch.fft": "fftfreq rfftfreq",
    "torch.Tensor": "new_empty new_empty_strided new_full new_ones new_tensor new_zeros pin_memory to",
    "torch.nn.Module": "to to_empty",
    "torch.UntypedStorage": "__new__",
    "torch.autocast": "__init__",
    "torch.utils._device.DeviceContext": "__init__",
    "torch.utils.cpp_extension": "include_paths",
    "torch.cuda": """
        caching_allocator_alloc can_device_access_peer current_stream default_stream get_device_capability
        get_device_name get_device_properties list_gpu_processes max_memory_allocated max_memory_reserved mem_get_info
        memory_allocated memory_reserved memory_stats memory_summary reset_max_memory_allocated
        reset_max_memory_cached reset_peak_memory_stats set_device set_per_process_memory_fraction synchronize
        utilization
    """,
    "torch.cuda.device": "__init__",
}
DEVICE_CLASSES = ("Generator", "Event")  # of torch, whose constructors do the same

# Modules of torch.cuda that get the public names of their namesakes in torch.npu, and further names that they get.
CUDA_MODULES = {
    "": "",
    ".random": "",
    ".amp": "autocast_mode common grad_scaler",
    ".amp.autocast_mode": "",
}
CUDA_MEMORY_FUNCTIONS = ("_record_memory_history", "_snapshot", "_dump_snapshot")
# The card has next to no float64 kernels.
CUDA_RENAMES = {"DoubleTensor": "FloatTensor", "CUDAGraph": "NPUGraph"}


@cache
def converted_functions() -> frozenset[str]:
    return frozenset(f"{owner}.{name}" for owner, names in DEVICE_ARGUMENTS.items() for name in names.split())


@cache
def _replaced() -> frozenset[str]:
    names = {*CUDA_RENAMES, *(f"memory.{name}" for name in CUDA_MEMORY_FUNCTIONS)}
    for module, further in CUDA_MODULES.items():
        members = [*vendor_exports(f"torch_npu.npu{module}"), *further.split()]
        names.update(f"{module}.{name}".lstrip(".") for name in members)
    return frozenset(f"torch.cuda.{name}" for name in names)


def replaces(name: str) -> bool:
    """Whether a dotted name under `torch.cuda`, or what it is an attribute of, becomes the npu's."""
    parts = name.split(".")
    owners = (".".join(parts[:end]) for end in range(3, len(parts) + 1))
    return name.removeprefix("torch.cuda") in CUDA_MODULES or not _replaced().isdisjoint(owners)
