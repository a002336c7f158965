// What the core knows of the card. Python fills it in from `ascend/profile.py` as the device starts.
#pragma once

#include <ATen/core/operator_name.h>

#include <map>

namespace drynpu {

inline struct Facts {
  size_t request_padding, block_unit, largest_small_block, small_segment, medium_segment, own_segment_from,
      own_segment_unit, streams_in_pool;
} facts;

// By overload, then by kind, such as "convert", or "placement" and an argument's name.
inline auto& choices = *new std::map<std::string, std::map<std::string, std::string>>;

// Empty if the profile says nothing.
inline std::string choice_for(const c10::OperatorName& name, const std::string& kind) {
  const auto found = choices.find(c10::toString(name));
  return found != choices.end() && found->second.contains(kind) ? found->second.at(kind) : "";
}

} // namespace drynpu
