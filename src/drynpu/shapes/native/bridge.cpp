// What Python calls. `shapes/bridge.py` declares the other side.
#include <torch/library.h>

#include "executor.h"
#include "values.h"

namespace drynpu::shapes {
namespace {

class Kernel final : public c10::OperatorKernel {
 public:
  explicit Kernel(Operator op) : op_(std::move(op)) {}
  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, c10::Stack* stack) {
    execute(op_, *stack);
  }

 private:
  const Operator op_;
};

struct NoWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

using Names = std::vector<std::string>;

// `kinds` lists operators by their names, without overloads.
void take_over(c10::Dict<std::string, Names> kinds) {
  std::set<std::pair<std::string, std::string>> listed;
  for (const auto& entry : kinds) {
    for (const std::string& name : entry.value()) {
      listed.emplace(entry.key(), "aten::" + name);
    }
  }
  NoWarnings no_warnings; // of a kernel that is overridden
  const c10::WarningUtils::WarningHandlerGuard guard(&no_warnings);
  auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto is = [&](const char* kind) { return listed.contains({kind, name.name}); };
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (!op || is("left") || !(op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || is("whole"))) {
      continue;
    }
    const auto is_view = [](const c10::Argument& result) { return result.alias_info() && !result.alias_info()->isWrite(); };
    if (std::ranges::none_of(op->schema().returns(), is_view)) {
      Operator described{
          *op, op->operatorDef_->op.lookup(kCpu), op->hasTag(at::Tag::pointwise) || is("pointwise"), is("overwrites"),
          is("keeps_truth"), is("product"), is("draws_a_mask")};
      library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(std::move(described))));
    }
  }
}

std::string content_of(const at::Tensor& tensor) {
  const Content content = state_of(tensor).content;
  return content == Content::kTrue ? "true" : content == Content::kMadeUp ? "made up" : "hollow";
}

bool is_computing() {
  return Computing::is_on;
}

} // namespace

TORCH_LIBRARY(drynpu_shapes, library) {
  library.def("note(str event, str operator) -> ()");
  library.def("set_hollow_from", [](int64_t bytes) { hollow_from = bytes; });
  library.def("install_allocator", [] { return install_allocator(), reinterpret_cast<int64_t>(&is_computing); });
  library.def("take_over", take_over);
  library.def("content", content_of);
  library.def("content_of_storage", [](c10::Storage storage) { return content_of(all_of(storage, at::kByte)); });
  library.def("make_up", make_up);
  library.def("vouch_for", [](const at::Tensor& tensor, bool is_true) {
    if (!state_of(tensor).is_hollow()) {
      set_state(tensor, is_true ? Content::kTrue : Content::kMadeUp);
    }
  });
  library.def("exchange_quiet", [](bool is_on) { return std::exchange(is_quiet, is_on); });
}

} // namespace drynpu::shapes
