// The storage description that the vendor's checkpoints carry beside each tensor, and that a card reads back.
#pragma once

#include <c10/util/strides.h>

#include "cards.h"
#include "torch_compat.h"

namespace drynpu {

inline std::string description_key(std::string key, c10::IntArrayRef numbers) {
  for (const int64_t number : numbers) {
    key += '/' + std::to_string(number);
  }
  return key + '/';
}

inline void describe_storage(const at::Tensor& tensor, std::unordered_map<std::string, bool>& metadata) {
  if (!tensor.has_storage() || tensor.storage().device_type() != kNpu || tensor.storage().nbytes() == 0) {
    return;
  }
  // It describes the whole storage, so a view of a part calls it a flat array.
  const int64_t elements = tensor.storage().nbytes() / tensor.itemsize();
  const bool whole = tensor.is_contiguous() && tensor.numel() == elements;
  const c10::IntArrayRef sizes = whole ? tensor.sizes() : c10::IntArrayRef(elements);
  const std::string format = sizes.size() == 4 ? "NCHW" : sizes.size() == 5 ? "NCDHW" : "ND";
  for (const std::string& key :
       {description_key("base_sizes_", sizes), description_key("base_strides_", c10::contiguous_strides(sizes)),
        description_key("storage_sizes_", sizes), "origin_format_/" + format, "npu_format_/" + format}) {
    metadata[key] = true;
  }
}

inline void register_checkpoint_metadata() {
  // A checkpoint's bytes are in base layout whatever it says, so loading has nothing to restore.
  torch::jit::TensorBackendMetaRegistry(kNpu, describe_storage, [](const at::Tensor&, auto&) {});
}

} // namespace drynpu
