"""A torch that lacks a name which drynpu patches still boots and imports, and refuses just what needs the name."""

import pytest

from helpers import python
from sweeps import sampled

# The name is taken away while drynpu's patches look for it, and is back for torch's own use.
PROGRAM = """
import os, pkgutil, torch
from drynpu import import_hooks, patching

def lacking(module, action):
    def act(imported):
        path, _, name = os.environ["LACKS"].rpartition(".")
        if os.environ["WHEN"] != module:
            return action(imported)
        owner = pkgutil.resolve_name(path) if path != module else imported
        kept = vars(owner)[name]
        delattr(owner, name)
        action(imported)
        setattr(owner, name, kept)
    import_hooks.when_imported(module, act)

patching.when_imported = lacking
import drynpu
drynpu.activate()
import torch._dynamo, torch._inductor.compile_fx, torch.nn.attention.flex_attention, torch.distributed as dist
from torch.utils.checkpoint import checkpoint

def scoped():
    with torch.npu.npugraph_ex.scope.deterministic(0):
        pass

def recomputed():
    dropped = lambda x: checkpoint(lambda x: torch.nn.functional.dropout(x).sin(), x, use_reentrant=False)
    torch.compile(dropped, backend="aot_eager")(x.clone().requires_grad_())

x = torch.ones(2).npu()
USES = {
    "host": lambda: torch.compile(lambda x: x + 1, backend="eager")(x.cpu()),
    "compile": lambda: torch.compile(lambda x: x + 2, backend="aot_eager")(x),
    "inductor": lambda: torch.compile(lambda x: x.view(-1))(x),
    "recompute": recomputed,
    "scope": scoped,
    "dlpack": lambda: torch.from_dlpack(x),
    "hccl": lambda: dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1),
}
for use in os.environ["USES"].split():
    try:
        USES[use]()
    except Exception as error:
        assert "does not work with torch" in str(error), error
        print(use)
"""
COMPILING = "compile inductor recompute"
# Each name, the module with whose import it is patched, and the uses that are then refused.
NAMES = {
    "torch._dynamo.output_graph.OutputGraph.init_ambient_guards": ("torch._dynamo", COMPILING),
    "torch._dynamo.output_graph.OutputGraph.call_user_compiler": ("torch._dynamo", f"host {COMPILING}"),
    "torch._dynamo.guards.CheckFunctionManager": ("torch._dynamo", COMPILING),
    "torch._dynamo.convert_frame.compute_cache_size": ("torch._dynamo", ""),
    "torch._dynamo.convert_frame.exceeds_recompile_limit": ("torch._dynamo", ""),
    "torch._dynamo.trace_rules.torch_non_c_binding_in_graph_functions": ("torch._dynamo", COMPILING),
    "torch.fx.experimental.proxy_tensor.maybe_handle_decomp": ("torch._dynamo", COMPILING),
    "torch._subclasses.functional_tensor.FunctionalTensorMode": ("torch._dynamo", COMPILING),
    "torch._subclasses.fake_tensor.FakeTensor._find_common_device": ("torch._dynamo", ""),
    "torch._prims.rng_prims.run_with_rng_state": ("torch._dynamo", "recompute"),
    "torch._functorch.aot_autograd.aot_module_simplified": ("torch._functorch.aot_autograd", COMPILING),
    "torch._inductor.codecache.FxGraphHashDetails": ("torch._inductor.codecache", "inductor"),
    "torch._inductor.codegen.common.get_backend_features": ("torch._inductor.codegen.common", "inductor"),
    "torch._inductor.codegen.wrapper.PythonWrapperCodegen": ("torch._inductor.codegen.wrapper", "inductor"),
    "torch._inductor.compile_fx.compile_fx_inner": ("torch._inductor.compile_fx", "inductor"),
    "torch._inductor.output_code.CompiledFxGraph": ("torch._inductor.output_code", "inductor"),
    "torch._export.aot_load": ("torch._export", ""),
    "torch.nn.attention.flex_attention._validate_device": ("torch.nn.attention.flex_attention", ""),
    "torch.utils.checkpoint._CheckpointFrame": ("torch.utils.checkpoint", "scope"),
    "torch.autograd._engine_run_backward": ("torch", "scope"),
    "torch._subclasses.fake_tensor.FakeTensorMode.dispatch": ("torch", COMPILING),
    "torch._tensor_str._Formatter": ("torch", ""),
    "torch._utils.get_tensor_metadata": ("torch", ""),
    "torch._weights_only_unpickler._get_user_allowed_globals": ("torch", ""),
    "torch._storage_classes": ("torch", ""),
    "torch._C._from_dlpack": ("torch", "dlpack"),
    "torch.distributed.distributed_c10d._new_process_group_helper": ("torch", "hccl"),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", sampled(NAMES, 0, always=["torch._inductor.output_code.CompiledFxGraph"]))
def test_only_what_needs_the_name_is_refused(name):
    when, refused = NAMES[name]
    uses = dict.fromkeys(["host", "compile", "scope", *refused.split()])
    done = python(PROGRAM, env={"LACKS": name, "WHEN": when, "USES": " ".join(uses)})
    assert set(done.stdout.split()) == set(refused.split())
    assert name.rpartition(".")[2] in done.stderr
