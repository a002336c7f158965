// The baseline for overhead.py: every computing operator goes through torch's cpu_fallback, which copies.
#include <ATen/native/CPUFallback.h>
#include <torch/library.h>

namespace {

void copying(const c10::OperatorHandle& op, c10::Stack* stack) {
  at::native::cpu_fallback(op, stack);
}

at::Tensor copy_from_and_resize(const at::Tensor& source, const at::Tensor& target) {
  return target.resize_(source.sizes()).copy_(source);
}

bool computes(const c10::FunctionSchema& schema) {
  const std::string& name = schema.name();
  const bool is_view = !schema.is_mutable() && !schema.returns().empty() && schema.returns()[0].alias_info();
  return name.starts_with("aten::") && !is_view && !name.starts_with("aten::empty") && name != "aten::set_" &&
      name != "aten::resize_";
}

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

} // namespace

extern "C" __attribute__((visibility("default"))) void use_copying_fallback() {
  Silence silence; // overriding the kernels is the point
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  library->impl("_copy_from_and_resize", copy_from_and_resize);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (op && op->hasKernelForDispatchKey(c10::DispatchKey::CPU) && computes(op->schema())) {
      library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&copying>());
    }
  }
}
