// The card's random state, a seed and an offset, and the CPU generators that are derived from it.
#pragma once

#include <ATen/core/Generator.h>

namespace drynpu {

at::Generator new_generator(c10::DeviceIndex card);
const at::Generator& default_generator(c10::DeviceIndex card);

// Python creates the default generators, so that torch.npu.default_generators are the same objects.
void set_default_generator(const at::Generator& generator);

// A private CPU generator for one operator call, determined by `generator`'s state. Advances the offset.
at::Generator draw_host_generator(const at::Generator& generator);

} // namespace drynpu
