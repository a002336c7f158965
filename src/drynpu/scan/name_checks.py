"""Findings in names: of torch, of torch_npu, and of what is imported."""

from __future__ import annotations

import ast
import re

from drynpu.ascend import transfer
from drynpu.ascend.names import is_vendor_name
from drynpu.ascend.porting import CUDA_PACKAGES
from drynpu.scan.names import chain_of, imported
from drynpu.scan.walker import DEVICE, Walker

_OLD_AUTOCAST = ("torch.is_autocast_enabled", "torch.get_autocast_gpu_dtype")  # with no argument, CUDA's
_DATA_PARALLEL = ("torch.nn.DataParallel", "torch.nn.parallel.DataParallel", "torch.nn.parallel.data_parallel")
_ASKS_FIRST = re.compile(r"avail|has_|find_spec|installed|TYPE_CHECKING|version|can_use", re.IGNORECASE)
_NOTHING_TO_PORT = ("torch.cuda.OutOfMemoryError", "torch.backends.cuda.sdp_kernel", "torch.backends.cudnn.flags")


class NameChecks(Walker):
    def _on_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias, name in imported(node):
            parts = name.split(".")
            owners = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
            package = next((owner for owner in owners if owner in CUDA_PACKAGES), None)
            if package and not (self._is_optional() or self._project.has_module(parts[0], self._file)):
                self._add(node, "cuda-package", package)
            if parts[-1] == "transfer_to_npu":
                self._transfer_line = self._transfer_line or node.lineno
            if alias.name != "*":
                self._check_npu_name(alias, name)

    _on_Import = _on_ImportFrom = _on_import

    def _is_optional(self) -> bool:
        """Whether an import is made only where it works."""
        tests = (ast.unparse(test) for test in self._conditions if not self._names_cuda(test))
        is_asked_for = any(map(_ASKS_FIRST.search, tests))
        return is_asked_for or self._is_for_cuda_alone() or self._is_caught("ImportError", "ModuleNotFoundError")

    def _on_name(self, node: ast.Name | ast.Attribute) -> None:
        parent = self._parents[-2]
        call = parent if isinstance(parent, ast.Call) and parent.func is node else None
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            return
        name = self._dotted(node)
        if name.startswith(("torch.", "torch_npu.")) and not name.startswith("torch.Tensor."):
            self._check_torch_name(node, name, call)
        elif isinstance(node, ast.Attribute):
            self._check_member(node, call)
            if not name:
                self._visit(node.value)

    _on_Name = _on_Attribute = _on_name

    def _check_torch_name(self, node: ast.expr, name: str, call: ast.Call | None) -> None:
        last = name.rpartition(".")[2]
        if name in _NOTHING_TO_PORT or self._has_twin(name):
            return
        if name == "torch.cuda.get_device_capability":
            self._add_unless_for_cuda(node, "cuda-capability", name)
        elif f"{name}.".startswith("torch.cuda."):
            self._add(node, "cuda-api", name, is_converted=transfer.replaces(name))
        elif name.startswith(("torch.backends.cudnn.", "torch.backends.cuda.")):
            self._add_unless_for_cuda(node, "cuda-setting", name)
        elif name == "torch.version.cuda" or (name in _OLD_AUTOCAST and call and not (call.args or call.keywords)):
            self._add(node, "cuda-api", name)
        elif name == "torch.profiler.ProfilerActivity.CUDA":
            self._add(node, "cuda-api", name, is_converted=True)
        elif name.startswith("torch.distributed.") and last in ("NCCL", "is_nccl_available", "ProcessGroupNCCL"):
            self._add(node, "nccl-backend", is_converted=not isinstance(self._parents[-2], ast.Compare))
        elif name in _DATA_PARALLEL and call:
            self._add(node, "data-parallel")
        elif not (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)):
            self._check_npu_name(node, name)

    def _add_unless_for_cuda(self, node: ast.AST, rule: str, detail: str) -> None:
        """For what has no counterpart, and so belongs in a CUDA branch."""
        if not self._is_for_cuda_alone():
            self._add(node, rule, detail)

    def _has_twin(self, name: str) -> bool:
        """A function that seeds each kind of device in turn."""
        twin = name.replace("torch.cuda.manual_seed", "npu.manual_seed")
        return twin != name and twin in self._source.code_of(self._scopes[-1])

    def _check_member(self, node: ast.Attribute, call: ast.Call | None) -> None:
        if node.attr == "cuda" and call:
            # Tensor.npu is given the argument as it is.
            is_named = any(self._names_cuda_device(value) for value in _arguments(call))
            self._add(node, "cuda-device", ".cuda()", is_converted=not is_named)
        elif node.attr == "is_cuda" and isinstance(node.ctx, ast.Load) and chain_of(node) != ["self", "is_cuda"]:
            decorators = [part for scope in self._scopes for part in getattr(scope, "decorator_list", ())]
            is_compiled = any(self._dotted(getattr(part, "func", part)) == "torch.compile" for part in decorators)
            self._add(node, "cuda-test", "is_cuda", is_converted=not is_compiled)
        elif node.attr in ("major", "minor") and "cuda.get_device_properties" in self._origin(node.value):
            self._add_unless_for_cuda(node, "cuda-capability", f"get_device_properties().{node.attr}")

    def _names_cuda_device(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            return self._dotted(node.func) == "torch.device" and any(map(self._names_cuda_device, node.args))
        node = node.values[0] if isinstance(node, ast.JoinedStr) and node.values else node
        return isinstance(node, ast.Constant) and bool(DEVICE.fullmatch(str(node.value)))

    def _origin(self, node: ast.expr) -> str:
        """The function whose result this is, directly or through a variable."""
        if isinstance(node, ast.Name):
            assert self._bindings
            binding = self._bindings.find(node.id)
            node = binding.value or node if binding else node
        return self._dotted(node.func) if isinstance(node, ast.Call) else ""

    def _check_npu_name(self, node: ast.AST, name: str) -> None:
        """Only the first level of `torch_npu` and of `torch.npu`, where the list of names is whole."""
        parts = re.sub(r"^torch\.npu\b", "torch_npu.npu", name).split(".")
        parts = parts[: 3 if parts[1:2] == ["npu"] else 2]
        is_tried = self._is_caught("ImportError" if isinstance(node, ast.alias) else "AttributeError")
        if parts[0] == "torch_npu" and not (parts[-1].startswith("_") or is_vendor_name(".".join(parts)) or is_tried):
            is_asked_for = re.search(rf"attr\(.*[\"']{parts[-1]}[\"']", self._source.code_of(self._scopes[0]))
            if not is_asked_for:
                self._add(node, "unknown-npu-name", ".".join(parts[1:]))

    def _on_Call(self, node: ast.Call) -> None:
        assert self._bindings
        name, first = self._dotted(node.func), (chain_of(node.func) or [""])[0]
        copied_at = binding.line if isinstance(node.func, ast.Name) and (binding := self._bindings.find(first)) else 0
        if 0 < copied_at < self._transfer_line and (name in transfer.converted_functions() or transfer.replaces(name)):
            self._add(node, "transfer-too-late", name)
        if name == "torch.load" and node.args and (self._after_transfer or self._transfer_line):
            parts = node.args[0].values if isinstance(node.args[0], ast.JoinedStr) else node.args[:1]
            for text in (part.value for part in parts if isinstance(part, ast.Constant)):
                if isinstance(text, str) and "cuda" in text:
                    self._add(node.args[0], "transfer-renames-file", repr(text[-100:]))
        self._visit_children(node)


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]
