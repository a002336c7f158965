// The screen in front of the rules. It costs a mask and a comparison; only a match calls device/rules/judge.py.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

namespace drynpu {

constexpr int64_t kHighestCopyRank = 8;

// What a call's card tensors are like.
struct Traits {
  uint64_t dtypes = 0; // a bit for each ScalarType
  int64_t rank = 0;

  void add(const at::Tensor& tensor) {
    dtypes |= uint64_t{1} << static_cast<int>(tensor.scalar_type());
    rank = std::max(rank, tensor.dim());
  }
};

class Screen {
 public:
  explicit Screen(std::string_view operator_name);
  void check(const Traits& traits) const {
    if (always_ || (traits.dtypes & dtypes_) || traits.rank > max_rank_) {
      apply_limits(traits);
    }
  }
  bool always_applies() const {
    return always_;
  }
  const std::string& family() const {
    return family_;
  }

 private:
  void apply_limits(const Traits& traits) const;

  std::string family_;
  bool always_ = false;
  uint64_t dtypes_ = 0;
  int64_t max_rank_ = 64;
};

// Adds a limit to the screen; `dtypes` are the card's names, separated by commas.
void watch(const char* family, std::string_view dtypes, int64_t max_rank);

// Raises the card's error, unless the rule is off or the run keeps going. For a note, whether it is on.
bool meet(const char* rule, std::string_view operator_name, const std::string& detail = "", const Traits& traits = {});

// Likewise, but returns the error's text.
std::string judge(const char* rule, std::string_view operator_name, const std::string& detail, const Traits& traits = {});

// Rules for composite operators, which never reach the boxed kernel under their own names.
void register_composite_rules();

} // namespace drynpu
