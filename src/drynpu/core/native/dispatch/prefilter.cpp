#include "dispatch/prefilter.h"

#include "dispatch/kernel_scope.h"

namespace drynpu {
namespace {

uint64_t bit_named(const std::string& name) {
  static const auto& bits = *[] {
    auto* bits = new std::map<std::string, uint64_t>{
        {"given", Traits::kGiven}, {"sparse", Traits::kSparse}, {"channels_last", Traits::kChannelsLast},
        {"internal_format", Traits::kInternalFormat}};
    for (int dtype = 0; dtype < static_cast<int>(at::ScalarType::Undefined); ++dtype) {
      bits->emplace(c10::getDtypeNames(static_cast<at::ScalarType>(dtype)).first, uint64_t{1} << dtype);
    }
    return bits;
  }();
  return bits.contains(name) ? bits.at(name) : 0; // an older torch lacks some dtypes
}

} // namespace

void Traits::add(const c10::IValue& value, const c10::TypePtr& declared) {
  if (value.isTensor()) {
    add(value.toTensor());
  } else if (value.isList() && !value.isIntList()) {
    for (const c10::IValue& item : value.toListRef()) {
      item.isTensor() ? add(item.toTensor()) : void();
    }
  } else if (value.isInt() && kind_of(declared) == c10::TypeKind::ScalarTypeType) {
    add(value.toScalarType());
  } else if (value.isInt() && kind_of(declared) == c10::TypeKind::MemoryFormatType) {
    add(value.toMemoryFormat());
  }
}

Prefilter& Prefilter::of(const c10::OperatorName& name) {
  static auto& all = *new std::unordered_map<c10::OperatorName, Prefilter*>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  Prefilter*& found = all[name];
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.name.c_str(), name.overload_name.c_str());
  // A library may define its operator again, with other arguments.
  if (!found || !(found->op_ == op) || found->watches_.size() != op.schema().arguments().size()) {
    found = new Prefilter(op);
  }
  return *found;
}

void Prefilter::watch(
    const std::string& overload, const std::string& argument, const std::vector<std::string>& traits,
    std::optional<int64_t> max_rank, bool has_predicate) {
  uint64_t bits = 0;
  for (const std::string& name : traits) {
    bits |= bit_named(name);
  }
  if (overload == "*") {
    of_any_operator_ |= bits;
    return;
  }
  Prefilter& prefilter = of(torch::jit::parseName(overload));
  prefilter.always_ |= traits.empty() && !max_rank;
  prefilter.has_predicate_ |= has_predicate;
  for (size_t position = 0; Watch& watch : prefilter.watches_) {
    if (argument == prefilter.op_.schema().arguments()[position++].name() || argument == "*") {
      watch = {watch.bits | bits, std::min(watch.max_rank, max_rank.value_or(watch.max_rank))};
    }
  }
}

Verdict Prefilter::check(std::span<const c10::IValue> arguments) const {
  bool matched = always_;
  size_t signature = 0; // all that a row can look at
  const std::vector<c10::Argument>& declared = op_.schema().arguments();
  for (size_t position = 0; position < arguments.size(); ++position) {
    Traits traits;
    traits.add(arguments[position], declared[position].real_type());
    matched |= matches(position, traits);
    signature = mix(signature, traits.bits, traits.rank);
  }
  if (!matched || in_kernel()) {
    return {};
  }
  return judge(op_, arguments, signature, has_predicate_);
}

} // namespace drynpu
