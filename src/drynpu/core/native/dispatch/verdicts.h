// The way from C++ to the rules, which are in Python. A verdict that lets the call go ahead is remembered.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

namespace drynpu {

struct Verdict {
  std::vector<std::string> notes; // a few change what the call does
  bool was_refused = false; // and goes ahead, because the rule is off or the run keeps going

  bool has(std::string_view note) const {
    return std::ranges::find(notes, note) != notes.end();
  }
};

// `signature` covers what the profile's rows look at. A predicate may look at anything but a tensor's values.
Verdict judge(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments, size_t signature, bool has_predicate);

// For a rule that C++ has seen broken. It returns if the rule is allowed, or the run keeps going.
void refuse(const char* rule, std::string_view operator_name, const std::string& detail = "");

// Of a declared type, or of what it holds if it is optional.
inline c10::TypeKind kind_of(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::OptionalType ? type->containedType(0)->kind() : type->kind();
}

template <class... Numbers>
size_t mix(size_t hash, Numbers... numbers) {
  ((hash = (hash ^ hash >> 29 ^ static_cast<size_t>(numbers)) * 0x9e3779b97f4a7c15 + 1), ...);
  return hash;
}

} // namespace drynpu
