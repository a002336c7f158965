"""What a graph's capture refuses, and what sync debug mode reports.

An inferred rule is one where the card says nothing, and its replays differ from eager code. Its wording is ours.
"""

from drynpu.ascend.rule import Rule

_FROZEN = "Ascend/pytorch, NPUGraph.cpp and NPUGeneratorImpl.cpp: a replay runs kernels only"
_SOURCE = "Ascend/pytorch, NPUGraph.cpp and npu/graphs.py"
_UNSUPPORTED = "ERR00007 PTA feature not supported"

GRAPH_RULES = (
    Rule(
        "capture-sync", "error", "report", "vllm-project/vllm-omni 4519; vllm-project/vllm-ascend 16736",
        "{operator} waits for the device during a graph's capture",
        "Move it out of the captured code, or keep the value on the device.",
        "NPU function error: error code is 107027 (stream is captured)\n"
        "EE9999: Not allow to synchronize captured-stream: {operator} waits for the device during graph capture.",
        "ERR00100 PTA call acl api failed",
    ),
    Rule(
        "capture-aclop", "error", "source", "Ascend/pytorch, NPUGraphsUtils.h; vllm-project/vllm-omni 7280",
        "{operator} takes one of the older kernels, which cannot be captured ({detail})",
        "Keep jit_compile and torch.npu.config.allow_internal_format off, or move the call out of the capture.",
        "Cannot run aclop operators during NPU graph capture. Current working aclop is {operator} ({detail}).",
        _UNSUPPORTED,
    ),
    Rule(
        "capture-unjoined", "error", "report", "vllm-project/vllm-ascend 13792",
        "a capture ends before it has waited for a stream that branched off it",
        "Call torch.npu.current_stream().wait_stream(side) before the capture ends.",
        "capture_end: NPU function error: AclmdlRICaptureEnd, error code is 107025\n"
        "EE9999: capture model contains a stream that was not joined to the original stream",
        "ERR00100 PTA call acl api failed",
    ),
    Rule(
        "graph-pinned-segments", "error", "source", _SOURCE,
        "ACLGraph capture is not supported when pin_memory_expandable_segments=True.",
        "Take that option out of PYTORCH_NPU_ALLOC_CONF.", "", _UNSUPPORTED,
    ),
    Rule(
        "capture-generator", "error", "source", "Ascend/pytorch, NPUGeneratorImpl.cpp",
        "{operator}", "Make, seed and position generators outside the captured code.", "", _UNSUPPORTED,
    ),
    Rule(
        "capture-host-state", "error", "inferred", _FROZEN,
        "a replay would differ from eager code, because {operator}",
        "Keep what changes on the device. Give an optimizer capturable=True, and one eager step before the capture.",
    ),
    Rule(
        "capture-host-constant", "note", "inferred", _FROZEN,
        "a host tensor that {operator} was captured with has changed, and the replay uses its old value",
        "Keep the tensor on the device.",
    ),
    Rule(
        "graph-task-queue", "error", "source", _SOURCE,
        "Do not support TASK_QUEUE_ENABLE = 2 during NPU graph capture", "Set it to 1 or 0.", "", _UNSUPPORTED,
    ),
    Rule(
        "graph-replay-in-capture", "error", "source", _SOURCE, "Cannot prepare for replay during capturing stage.",
        "Call the inner graph's code in place of its replay.", "", _UNSUPPORTED, has_result=False,
    ),
    Rule(
        "graph-arguments", "error", "source", _SOURCE, "{detail}", "Correct the argument that is named.", "",
        "ERR00001 PTA invalid parameter", has_result=False,
    ),
    Rule(
        "graph-misuse", "error", "source", _SOURCE, "{detail}",
        "Capture once, on a side stream, before the graph is used.", has_result=False,
    ),
    Rule(
        "sync-debug", "error", "source", "Ascend/pytorch, NPUFunctions.cpp and AclInterface.cpp",
        "{operator} waits for the device, and sync debug mode is 'error'",
        "Keep the value on the device, or call torch.npu.set_sync_debug_mode('default').",
        "called a synchronizing NPU operation: {operator}",
    ),
)  # fmt: skip
