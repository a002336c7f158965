"""Every change that compiling for the device makes to torch's own names, each with its reason.

They are made when the module is imported, to keep Dynamo and Inductor out of a start that needs neither.
"""

from __future__ import annotations

import threading
from functools import partial, wraps
from typing import Any

import torch

from drynpu.device.compile.backends import VENDOR_BACKENDS, graph_backend
from drynpu.import_hooks import when_imported


def apply() -> None:
    when_imported("torch._dynamo", _patch_dynamo)
    when_imported("torch._inductor.config", _add_options)
    when_imported("torch._inductor.compile_fx", _compile_on_the_host)
    when_imported("torch._inductor.output_code", _call_on_aliases)
    when_imported("torch.nn.attention.flex_attention", _admit_the_device)


def _patch_dynamo(dynamo: Any) -> None:
    from torch._prims import rng_prims
    from torch.fx.experimental import proxy_tensor

    from drynpu.device.compile import interface, opaque

    for name in VENDOR_BACKENDS:
        dynamo.register_backend(partial(graph_backend), name=name)
    interface.register(dynamo)
    setattr(torch.ops, opaque.NAMESPACE, opaque.Twins(opaque.NAMESPACE))
    _trace_twins(proxy_tensor)
    _trace_matmul_as_torch_does()
    _replay_on_the_card(rng_prims)


def _trace_matmul_as_torch_does() -> None:
    """The core has a kernel for matmul, to check its rank, which would hide the one that takes symbolic shapes."""
    matmul, keys = torch.ops.aten.matmul.default, torch._C.DispatchKey
    for key in (keys.AutogradPrivateUse1, keys.PrivateUse1):
        matmul.py_impl(key)(matmul.py_kernels[keys.CompositeImplicitAutograd])


def _trace_twins(proxy_tensor: Any) -> None:
    """This is asked about every operator that is traced, before it is decomposed."""
    from drynpu.device.compile import tracing

    decompose = proxy_tensor.maybe_handle_decomp

    def maybe_handle_decomp(mode: Any, op: Any, args: Any, kwargs: Any) -> Any:
        if found := tracing.substitute(op, args, kwargs):
            with mode:
                return found[0](*args, **found[1])
        return decompose(mode, op, args, kwargs)

    proxy_tensor.maybe_handle_decomp = maybe_handle_decomp


def _replay_on_the_card(rng_prims: Any) -> None:
    """torch's two operators know a fixed list of devices."""
    from torch._subclasses import FakeTensorMode

    from drynpu.device.compile import random_state

    backend_select = torch._C.DispatchKey.BackendSelect
    save, restore = rng_prims.run_and_save_rng_state, rng_prims.run_with_rng_state
    save_elsewhere, restore_elsewhere = save.py_kernels[backend_select], restore.py_kernels[backend_select]

    def run_and_save(op: Any, *args: Any, **kwargs: Any) -> Any:
        if (generator := random_state.generator_for(args, kwargs)) is None:
            return save_elsewhere(op, *args, **kwargs)
        return random_state.padded_state(generator), op(*args, **kwargs)

    def run_with(state: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        if (generator := random_state.generator_for(args, kwargs)) is None:
            return restore_elsewhere(state, op, *args, **kwargs)
        return random_state.replay(generator, state, op, args, kwargs)

    def fake_run_and_save(mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        with mode:
            state, result = run_and_save(op, *args, **kwargs)
        return mode.from_tensor(state, static_shapes=True), result

    save.py_kernels[backend_select], restore.py_kernels[backend_select] = run_and_save, run_with
    save.python_key_table[FakeTensorMode] = fake_run_and_save
    save._dispatch_cache.clear()
    restore._dispatch_cache.clear()


def _add_options(config: Any) -> None:
    """`npu_backend` is the vendor's. `npu_revision` puts drynpu's version and the rules allowed in cache keys."""
    from drynpu import compat

    compat.add_config_option(config, "npu_backend", "default")
    compat.add_config_option(config, "npu_revision", "")


def _compile_on_the_host(module: Any) -> None:
    """Every route to Inductor passes here, and it calls itself once for each layer of settings."""
    compile_fx, calls = module.compile_fx, threading.local()

    @wraps(compile_fx)
    def compile_for_the_card(
        model_: Any,
        example_inputs_: Any,
        inner_compile: Any = module.compile_fx_inner,
        config_patches: Any = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        from drynpu.device.compile import inductor

        if args or getattr(calls, "active", False):
            return compile_fx(model_, example_inputs_, inner_compile, config_patches, *args, **options)
        calls.active = True
        try:
            return inductor.compile_graph(compile_fx, model_, example_inputs_, inner_compile, config_patches, **options)
        finally:
            calls.active = False

    module.compile_fx = compile_for_the_card


def _call_on_aliases(output_code: Any) -> None:
    """Here and not around the compiler, so that code loaded from either disk cache gets it too."""
    from drynpu.device.compile.retarget import run_on_host

    call = output_code.CompiledFxGraph.__call__

    def call_with_placement(self: Any, inputs: list[Any]) -> Any:
        placement = self.fx_kwargs.get("npu_placement")
        return call(self, inputs) if placement is None else run_on_host(partial(call, self), placement, inputs)

    output_code.CompiledFxGraph.__call__ = call_with_placement


def _admit_the_device(flex_attention: Any) -> None:
    """It checks the device against a fixed list. The vendor lifts the check too."""
    validate = flex_attention._validate_device

    def _validate_device(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if query.device.type != "npu":
            validate(query, key, value)

    flex_attention._validate_device = _validate_device
