"""The vendor's graph engine. It compiles through drynpu's backend; the engine's own limits are not modelled."""

import logging as _logging

import torch_npu as _torch_npu  # it comes first, and makes drynpu importable
from drynpu import missing as _missing
from drynpu.compile import engine as _engine
from drynpu.compile.engine import (
    patch_for_hcom,
    register_fx_node_ge_converter,
    use_internal_format_weight,
)
from drynpu.compile.engine_options import TorchairConfig as CompilerConfig
from drynpu.compile.replacements import register_replacement
from drynpu.determinism import scope as _scope

get_npu_backend, get_compiler = _engine.TORCHAIR.get_npu_backend, _engine.TORCHAIR.get_compiler
logger = _logging.getLogger(__name__)

_missing.fill_package(
    __name__,
    {
        "configs.compiler_config": {"CompilerConfig": CompilerConfig},
        "core.utils": {"logger": logger},
        "experimental.inference": {"use_internal_format_weight": use_internal_format_weight},
        "ge_concrete_graph.ge_apis": {},  # the vendor's examples import it, and do not use it
        "inference": {"cache_compile": _engine.TORCHAIR.cache_compile, "set_dim_gears": _engine.set_dim_gears},
        "scope": {
            **dict.fromkeys(("npu_stream_switch", "super_kernel", "op_never_timeout"), _engine.scheduling_hint),
            "deterministic": _scope.deterministic,
            "limit_core_num": _scope.limit_core_num,
            "npu_wait_tensor": _engine.npu_wait_tensor,
        },
    },
)
