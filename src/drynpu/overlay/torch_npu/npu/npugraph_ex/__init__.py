from drynpu import missing as _missing
from drynpu.npu.graph_compiler import compile_fx
from torch_npu.npu.npugraph_ex import scope

__getattr__ = _missing.attribute_hook(__name__, register_replacement="drynpu.compile.replacements:register_replacement")
