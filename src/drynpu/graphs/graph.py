"""The graph as its user sees it, under the vendor's names."""

from __future__ import annotations

import contextlib
import json
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from drynpu import core, enforce
from drynpu.files import write_file
from drynpu.state import allocator_config, devices, pools, streams
from drynpu.state.capture import bad_argument, capture, misuse

if TYPE_CHECKING:
    from drynpu.graphs.recorder import Recorder
    from drynpu.graphs.steps import Recording, Step

_ERROR_MODES = ("global", "thread_local", "relaxed")
_LENGTHS = {
    "npu::npu_fused_infer_attention_score": ("actual_seq_lengths", "actual_seq_lengths_kv"),
    "npu::npu_fused_infer_attention_score_v2": ("actual_seq_qlen", "actual_seq_kvlen"),
    "atb::_npu_paged_attention": ("context_lens",),
    "npu::npu_fusion_attention_v3": ("actual_seq_qlen", "actual_seq_kvlen"),
    "npu::npu_fusion_attention_grad_v3": ("actual_seq_qlen", "actual_seq_kvlen"),
}


def is_current_stream_capturing() -> bool:
    """Any side stream is taken to have joined the capture. The default stream cannot."""
    return capture.recorder is not None and not capture.updated and streams.current_stream() != streams.default_stream()


def graph_pool_handle() -> tuple[int, int]:
    return pools.new_pool_id()


class NPUGraph:
    def __init__(self) -> None:
        self.auto_dispatch_capture = False
        self._recorder: Recorder | None = None
        self._recording: Recording | None = None

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        """Graphs share no memory here, whatever their pool, and other streams' threads are never checked."""
        if capture_error_mode not in _ERROR_MODES:
            bad_argument(f"Unknown capture error mode {capture_error_mode!r}. Expected one of {_ERROR_MODES}.")
        if not (pool is None or (isinstance(pool, tuple) and len(pool) == 2)):
            raise TypeError(f"pool must come from graph_pool_handle() or NPUGraph.pool(), but is {pool!r}")
        if os.environ.get("TASK_QUEUE_ENABLE", "").strip() == "2" and os.environ.get("ASCEND_LAUNCH_BLOCKING") != "1":
            enforce.refuse("graph-task-queue")
        if allocator_config.state.pinned_expandable:
            enforce.refuse("graph-pinned-segments")
        if self._recording:
            misuse("This NPUGraph instance already owns a captured graph. Make another, or call reset().")
        stream = streams.current_stream()
        streams.refuse_external(stream, "NPUGraph::capture_begin")
        if stream == streams.default_stream():
            misuse("NPU graphs must be captured on a non-default stream. torch.npu.graph provides one.")
        from drynpu.graphs.recorder import Recorder  # slow to import

        capture.start(Recorder())
        self._recorder = capture.recorder
        self._stream, self._pool = stream, pool or pools.new_pool_id()

    def capture_end(self) -> None:
        if self._recorder is None or self._recorder is not capture.recorder:
            misuse("capture_end() called before capture_begin().")
        recording, self._recorder = self._recorder.recording, None
        has_unjoined_stream = core.native.has_unjoined_stream()
        capture.stop()
        if streams.current_stream() != self._stream:
            misuse("Capture must end on the same stream it began on.")
        if has_unjoined_stream:
            enforce.refuse("capture-unjoined")
        self._recording = recording

    def replay(self) -> None:
        recording = self._captured("replay")
        if capture.recorder is not None:
            enforce.fail("graph-replay-in-capture")
        with devices.device(self._stream.device):
            recording.replay()

    def reset(self) -> None:
        if self._recorder is not None and self._recorder is capture.recorder:
            capture.stop(is_kept=False)
        self._recorder = self._recording = None

    def pool(self) -> tuple[int, int]:
        self._captured("pool()")
        return self._pool

    def register_generator_state(self, generator: torch.Generator) -> None:
        """There is nothing to note: the capture finds every generator that it draws from."""
        if not isinstance(generator, torch.Generator) or generator.device.type != "npu":
            raise TypeError(f"expected a generator of the npu, but got {generator!r}")

    def update(self, cpu_update_input: list[dict[str, Any]]) -> None:
        """New host arguments, such as lengths, for the attention calls: one dict for each, or one for all."""
        from drynpu.graphs.recorder import Recorder

        if not self.auto_dispatch_capture:
            bad_argument("The current graph configuration does not support update: use auto_dispatch_capture=True.")
        steps = list(filter(_is_updatable, self._captured("update").steps))
        changes = cpu_update_input * len(steps) if len(cpu_update_input) == 1 else cpu_update_input
        if len(changes) != len(steps):
            bad_argument(f"There are {len(steps)} operators that need to be updated, and {len(changes)} updates.")
        for step, change in zip(steps, changes, strict=True):
            # As on the card, a key that is not this call's is passed over, so that one dict can serve all.
            for name in change.keys() & {*step.arguments, *_LENGTHS[step.op.name()]}:
                step.arguments[name] = Recorder().describe(change[name])

    def debug_dump(self, debug_path: str) -> None:
        """A JSON list of the recorded operators, in order. The card's lists its kernels."""
        if self._recording is None:
            warnings.warn("Called NPUGraph::debug_dump without a preceding successful capture.", stacklevel=2)
            return
        tasks = [{"name": str(step.op), "args": {"Task Id": n}} for n, step in enumerate(self._recording.steps)]
        write_file(Path(debug_path), json.dumps(tasks, indent=1))

    def super_kernel_optimize(self, optimize_options: Any = None, debug_options: Any = None) -> None:
        """On the card this fuses kernels, which changes speed and no value."""
        for name, options in (("optimize_options", optimize_options), ("debug_options", debug_options)):
            if not isinstance(options, dict | None):
                bad_argument(f"{name} param must be dict or None.")
        self._captured("super_kernel_optimize")

    def _captured(self, method: str) -> Recording:
        if self._recording is None:
            misuse(f"Called NPUGraph::{method} without a preceding successful capture.")
        return self._recording


class AcceleratorGraph(NPUGraph):
    """`torch.accelerator.Graph`, which captures on the current stream."""

    def __init__(self, keep_graph: bool = False, *, pool: Any = None, capture_error_mode: str = "default") -> None:
        super().__init__()
        self.graph_pool, self.capture_error_mode = pool, capture_error_mode

    def capture_begin(self) -> None:  # type: ignore[override]
        mode = "global" if self.capture_error_mode == "default" else self.capture_error_mode
        super().capture_begin(self.graph_pool, mode)

    def instantiate(self) -> None:
        """As on the card, the end of the capture has done it."""

    def enable_debug_mode(self) -> None:
        """`debug_dump` works without it."""

    def __enter__(self) -> None:
        devices.synchronize()
        core.native.empty_cache()
        self.capture_begin()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is None:
            self.capture_end()
        else:
            self.reset()


def _is_updatable(step: Step) -> bool:
    name = step.op.name()
    return name in _LENGTHS and not (name.endswith("_v3") and step.arguments["input_layout"] == "BNSD")


class graph:
    """Captures the work of a `with` block, on a side stream."""

    default_capture_stream: ClassVar[torch.Stream | None] = None

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: Any = None,
        stream: torch.Stream | None = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        shared = graph.default_capture_stream
        if shared is None or shared.device_index != devices.current_device():
            shared = graph.default_capture_stream = streams.Stream()
        self.npu_graph, self.capture_error_mode = npu_graph, capture_error_mode
        self.pool = () if pool is None else (pool,)
        self.capture_stream = shared if stream is None else stream
        npu_graph.auto_dispatch_capture = auto_dispatch_capture

    def __enter__(self) -> None:
        devices.synchronize()
        core.native.empty_cache()
        with contextlib.ExitStack() as undo:
            undo.enter_context(streams.stream(self.capture_stream))
            self.npu_graph.capture_begin(next(iter(self.pool), None), self.capture_error_mode)
            self._undo = undo.pop_all()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        with self._undo:
            if kind is None:
                self.npu_graph.capture_end()
            else:
                self.npu_graph.reset()  # half a graph would replay without a word
