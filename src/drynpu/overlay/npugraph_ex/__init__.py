"""The vendor's graph-capturing backend. It compiles through drynpu's; its own limits are not modelled."""

import logging as _logging

import torch_npu as _torch_npu  # it comes first, and makes drynpu importable
from drynpu import missing as _missing
from drynpu.compile import engine as _engine
from drynpu.compile import engine_options as _options
from drynpu.compile.engine_options import NpugraphExConfig as CompilerConfig
from drynpu.compile.replacements import register_replacement
from drynpu.determinism import scope as _scope
from drynpu.npu.graph_compiler import compile_fx

get_npu_backend, get_compiler = _engine.NPUGRAPH_EX.get_npu_backend, _engine.NPUGRAPH_EX.get_compiler
logger = _logging.getLogger(__name__)

_missing.fill_package(
    __name__,
    {
        "configs.compiler_config": {
            "CompilerConfig": CompilerConfig,
            "_process_kwargs_options": _options._process_kwargs_options,
        },
        "core.utils": {"logger": logger},
        "inference": {"cache_compile": _engine.NPUGRAPH_EX.cache_compile},
        "scope": {"deterministic": _scope.deterministic, "limit_core_num": _scope.limit_core_num},
    },
)
