// Every difference between torch versions that the native code sees, found by probing for the feature.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/CachingDeviceAllocator.h>

// c10::DeviceAllocator, behind torch.accelerator's memory calls, came with this header in 2.9.
#if __has_include(<c10/core/AllocatorConfig.h>)
#define DRYNPU_HAS_DEVICE_ALLOCATOR 1
#else
#define DRYNPU_HAS_DEVICE_ALLOCATOR 0
#endif

#if DRYNPU_HAS_DEVICE_ALLOCATOR
#include <ATen/core/CachingHostAllocator.h>
#endif

namespace drynpu {

// format_size moved from the second namespace to the first in 2.8.
using namespace c10::CachingAllocator;
using namespace c10::CachingDeviceAllocator;

#if DRYNPU_HAS_DEVICE_ALLOCATOR
using DeviceAllocatorBase = c10::DeviceAllocator;
using PinnedAllocatorBase = at::HostAllocator;
#else
using DeviceAllocatorBase = c10::Allocator;
using PinnedAllocatorBase = c10::Allocator;
#endif

} // namespace drynpu

// Declared here because their headers pull in all of ATen, or Python.h, and double the build time.
namespace at::autocast {
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device_type);
TORCH_API Tensor cached_cast(at::ScalarType to_type, const Tensor& arg, c10::DeviceType device_type);
} // namespace at::autocast

namespace at::native {
TORCH_API TensorImpl* resize_impl_cpu_(TensorImpl* self, IntArrayRef size, OptionalIntArrayRef stride, bool resize_storage = true);
} // namespace at::native

namespace torch::utils {
TORCH_API void device_lazy_init(at::DeviceType device_type);
TORCH_API void set_requires_device_init(at::DeviceType device_type, bool value);
} // namespace torch::utils

// From Python's stable interface, likewise.
struct _object;
extern "C" {
int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyGILState_GetThisThreadState();
_object* PyEval_GetFrame();
_object* PyFrame_GetBack(_object*);
_object* PyFrame_GetCode(_object*);
int PyFrame_GetLineNumber(_object*);
void Py_IncRef(_object*);
void Py_DecRef(_object*);
}
