#include "rules.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>

#include <unordered_map>

#include "kernel_scope.h"

namespace drynpu {
namespace {

constexpr int64_t kNoLimit = 64;

constexpr std::pair<at::ScalarType, std::string_view> kDtypeNames[] = {
    {at::kByte, "DT_UINT8"}, {at::kChar, "DT_INT8"}, {at::kShort, "DT_INT16"}, {at::kInt, "DT_INT32"},
    {at::kLong, "DT_INT64"}, {at::kDouble, "DT_DOUBLE"}, {at::kComplexHalf, "DT_COMPLEX32"},
    {at::kComplexFloat, "DT_COMPLEX64"}, {at::kComplexDouble, "DT_COMPLEX128"}, {at::kUInt16, "DT_UINT16"},
    {at::kUInt32, "DT_UINT32"}, {at::kUInt64, "DT_UINT64"}, {at::kFloat8_e4m3fn, "DT_FLOAT8_E4M3FN"},
    {at::kFloat8_e5m2, "DT_FLOAT8_E5M2"}, {at::kFloat8_e4m3fnuz, "DT_FLOAT8_E4M3FNUZ"},
    {at::kFloat8_e5m2fnuz, "DT_FLOAT8_E5M2FNUZ"}};

struct Watch {
  uint64_t dtypes;
  int64_t max_rank;
};

auto& watches = *new std::unordered_multimap<std::string, Watch>;

std::string_view family_of(std::string_view name) {
  if (name.starts_with("aten::")) {
    name.remove_prefix(sizeof "aten::" - 1);
  } else if (name.find("::") != name.npos) {
    return name;
  }
  return name.ends_with("_") && !name.ends_with("__") ? name.substr(0, name.size() - 1) : name;
}

} // namespace

void watch(const char* family, std::string_view dtypes, int64_t max_rank) {
  uint64_t mask = 0;
  const std::string listed = std::string(dtypes) + ",";
  for (const auto& [dtype, name] : kDtypeNames) {
    mask |= uint64_t{listed.find(std::string(name) + ",") != listed.npos} << static_cast<int>(dtype);
  }
  watches.emplace(family, Watch{mask, max_rank});
}

Screen::Screen(std::string_view operator_name) : family_(family_of(operator_name)) {
  always_ = family_.find("::") != family_.npos; // a library's operator gets here only through the host fallback
  for (const std::string& name : {family_, std::string("*")}) {
    for (auto [found, end] = watches.equal_range(name); found != end; ++found) {
      const Watch& watch = found->second;
      always_ |= watch.dtypes == 0 && watch.max_rank == kNoLimit;
      dtypes_ |= watch.dtypes;
      max_rank_ = std::min(max_rank_, watch.max_rank);
    }
  }
}

void Screen::apply_limits(const Traits& traits) const {
  meet("", family_, "", traits);
}

std::string judge(const char* rule, std::string_view operator_name, const std::string& detail, const Traits& traits) {
  // An operator, and not a ctypes callback, so that a KeyboardInterrupt in it is not lost.
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("drynpu::judge", "");
  std::string dtypes;
  for (const auto& [dtype, name] : kDtypeNames) {
    if (traits.dtypes >> static_cast<int>(dtype) & 1) {
      (dtypes += dtypes.empty() ? "" : ",") += name;
    }
  }
  // torch hands a Python kernel's call to any active dispatch mode.
  const c10::impl::TorchDispatchModeTLS modes = c10::impl::TorchDispatchModeTLS::get_state();
  const c10::impl::ForceDispatchKeyGuard keys;
  c10::impl::TorchDispatchModeTLS::set_state({});
  const auto restore = c10::make_scope_exit([&] { c10::impl::TorchDispatchModeTLS::set_state(modes); });
  c10::Stack stack{rule, std::string(family_of(operator_name)), dtypes, traits.rank, detail};
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  return stack[0].toStringRef();
}

bool meet(const char* rule, std::string_view operator_name, const std::string& detail, const Traits& traits) {
  // A mismatch is about the user's own tensors, whoever is working on them.
  if (in_kernel() && std::string_view(rule) != "device-mismatch") {
    return false;
  }
  const std::string answer = judge(rule, operator_name, detail, traits);
  TORCH_CHECK(answer.empty() || answer == "applies", answer);
  return !answer.empty();
}

} // namespace drynpu
