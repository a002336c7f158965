from drynpu import missing as _missing
from drynpu.graphs.callables import make_graphed_callables
from drynpu.graphs.graph import NPUGraph, graph, graph_pool_handle, is_current_stream_capturing
from drynpu.graphs.tasks import (
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
    super_kernel_scope_begin,
    super_kernel_scope_end,
)

__getattr__ = _missing.attribute_hook(__name__)
