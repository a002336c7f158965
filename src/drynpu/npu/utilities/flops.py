"""`FlopsCounter`: the operations of the card's matmuls, convolutions and fused attention, as the vendor counts them."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from drynpu.ops.attention.layouts import as_bnsd

_Key = torch._C.DispatchKey
_COUNTED_BY_TORCH = ("mm", "addmm", "bmm", "baddbmm", "convolution", "_convolution", "convolution_backward")


def _attention(arguments: dict[str, Any]) -> int:
    """A multiplication and its addition are one operation here, a mask saves none, and packed sequences are equal."""
    tensors = [arguments[name] for name in ("query", "key", "value")]
    if layout := arguments.get("input_layout", "").upper():
        kv_heads = arguments["head_num"] * tensors[1].shape[-1] // tensors[0].shape[-1]
        counts = arguments["head_num"], kv_heads, kv_heads
        tensors = [as_bnsd(tensor, layout, heads) for tensor, heads in zip(tensors, counts, strict=True)]
    (batch, heads, rows, width), (*_, keys, _), (*_, value_width) = (tensor.shape for tensor in tensors)
    if layout == "TND":
        batch = len(arguments["actual_seq_qlen"])
        rows, keys = rows // batch, keys // batch
    return int(batch * heads * rows * keys * (width + value_width))


def _flops(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    name = op.overloadpacket.__name__
    if op.namespace == "aten" and name in _COUNTED_BY_TORCH:
        return int(flop_registry[op.overloadpacket](*args, **kwargs, out_val=result))
    if op.namespace == "aten" and name in ("mv", "dot"):  # the card's matmul takes vectors too
        return int(2 * args[0].numel())
    if name.startswith(("npu_fusion_attention", "_scaled_dot_product_flash_attention")):
        arguments = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        return _attention(arguments) * (2 if "grad" in name or "backward" in name else 1)
    return 0


class _Tally(TorchDispatchMode):
    """One for the process, which every counter shares. It sees the thread that started it."""

    is_on = is_paused = False
    recorded = traversed = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(getattr(value, "is_npu", False) for value in tree_leaves(args)):
            return op(*args, **kwargs)
        has = op.has_kernel_for_dispatch_key
        if has(_Key.CompositeImplicitAutograd) and not has(_Key.CPU):  # inference mode hands these over whole
            with self:
                return op._op_dk(
                    _Key.PrivateUse1 if has(_Key.PrivateUse1) else _Key.CompositeImplicitAutograd, *args, **kwargs
                )
        result = op(*args, **kwargs)
        flops = _flops(op, args, kwargs, result)
        self.traversed += flops
        self.recorded += 0 if self.is_paused else flops
        return result


_tally: Any = _Tally()  # type: ignore[no-untyped-call]


class _FlopsCounter:
    def start(self) -> None:
        if not _tally.is_on:
            _tally.__enter__().is_on = True

    def stop(self) -> None:
        """Also sets the counts to zero, so read them first."""
        if _tally.is_on:
            _tally.__exit__(None, None, None)
        _tally.is_on = _tally.is_paused = False
        _tally.recorded = _tally.traversed = 0

    def pause(self) -> None:
        _tally.is_paused = True

    def resume(self) -> None:
        _tally.is_paused = False

    def get_flops(self) -> list[int]:
        """The count without what ran while it was paused, and with it."""
        return [_tally.recorded, _tally.traversed]


class FlopsCounter(_FlopsCounter):
    def __init__(self) -> None:
        message = "torch_npu.utils.flops_count.FlopsCounter() will be deprecated: use torch_npu.utils.FlopsCounter()."
        warnings.warn(message, FutureWarning, stacklevel=2)
