"""Multi-head latent attention's step into the cache: an RMS norm, a rotary embedding, and two writes."""

from __future__ import annotations

import torch
from torch import Tensor

from drynpu.ops.cache_writes import write_rows, write_slots
from drynpu.ops.call import HALVES, NO_TILING, Call, Out, either, like
from drynpu.ops.dtypes import expect_no_reinterpretation
from drynpu.ops.norms import rms_normalised
from drynpu.ops.packing import saturate
from drynpu.ops.registry import operator
from drynpu.ops.rotary import embed_interleaved

_MODES = ("Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ")
_CACHES = (("k_cache", "k_rope_scale"), ("ckv_cache", "c_kv_scale"))


def _tile(cache: Tensor) -> int:
    return 16 if cache.is_floating_point() else 32


def _block_size(cache: Tensor) -> int:
    return cache.shape[2 if cache.dim() == 5 else 1]


def _check_cache(call: Call, name: str, scale: str, width: int) -> None:
    cache, (batch, heads, length, _) = getattr(call, name), call.kv.shape
    call.expect(scale, (torch.float32,), [width])
    dtypes = (torch.int8 if call.given(scale) else call.kv.dtype,)
    tiled, tile = call.cache_mode.endswith("NZ"), _tile(cache)
    call.expect(name, dtypes, ranks=(4, 5) if tiled else (4,))
    if call.cache_mode == "Norm":
        call.expect(name, dtypes, (batch, heads, cache.shape[2], width))
        call.require(cache.shape[2] >= length, f"{name} must have room for the {length} tokens of kv")
        return
    blocks, size = cache.shape[0], _block_size(call.k_cache)
    call.expect(name, dtypes, (blocks, size, heads, width), *[(blocks, width // tile, size, heads, tile)] * tiled)
    call.require(size > 0, f"a block of {name} must hold a token")
    if tiled:
        call.require(width % tile == 0 and cache.is_contiguous(), f"{name} must be contiguous, in tiles of {tile}")


def _plan(call: Call) -> list[Out]:
    for name, rank in (("kv", 4), ("gamma", 1), ("cos", 4)):
        call.require(getattr(call, name).dim() == rank, f"{rank}D tensor expected for input {name}")
    call.one_of("cache_mode", _MODES)
    call.refuse_given("k_rope_offset", "c_kv_offset")
    expect_no_reinterpretation(call, k_cache_dtype=call.k_cache, ckv_cache_dtype=call.ckv_cache)
    call.expect("kv", HALVES)
    (batch, heads, length, width), rope = call.kv.shape, call.cos.shape[3]
    call.require(rope % 2 == 0 and rope <= width, f"the last dimension of cos must be even, and at most {width}")
    shapes = (batch, 1, length, rope), (batch, heads, length, rope), (batch, 1, 1, rope)
    if call.cos.shape not in shapes or call.sin.shape != call.cos.shape:
        call.fail(f"cos or sin shape is invalid: both must be {either(shapes)}", NO_TILING)
    for name in ("cos", "sin"):
        call.expect(name, (call.kv.dtype,))
    call.documented("the last dimension of cos", rope, (64,))
    if call.v is None:
        call.documented("the size of gamma", width - rope, (512,))
    call.expect("gamma", (call.kv.dtype,), [width - rope if call.v is None else width])
    if call.v is not None:
        call.expect("v", (call.kv.dtype,), (batch, heads, length, *call.v.shape[-1:]))
    widths = (rope, width - rope) if call.v is None else (width, call.v.shape[3])
    for names, own in zip(_CACHES, widths, strict=True):
        _check_cache(call, *names, own)
    count = -(-length // _block_size(call.k_cache)) if "BLK" in call.cache_mode else length
    call.expect_index("index", torch.int64, (batch, count), (batch * count,))
    return [Out((batch, heads, length, own), call.kv.dtype) for own in widths]


def _compute(call: Call) -> tuple[Tensor, Tensor]:
    kv, rope = call.kv.float(), call.cos.shape[3]
    if call.v is None:
        latent, turned = kv.split([kv.shape[3] - rope, rope], 3)
        return embed_interleaved(turned, call.cos, call.sin), rms_normalised(latent, call.gamma, call.epsilon)
    key = rms_normalised(kv, call.gamma, call.epsilon)
    key[..., :rope] = embed_interleaved(key[..., :rope], call.cos, call.sin)
    return key, call.v.to(torch.float32, copy=True)


def _write(call: Call, cache: Tensor, values: Tensor) -> None:
    (batch, _, length, _), rows = values.shape, values.transpose(1, 2).flatten(0, 1)
    if not rows.numel():
        return
    index = call.index.reshape(batch, -1)
    if call.cache_mode == "Norm":
        entries = torch.arange(batch, device=call.device)[:, None].expand_as(index)
        write_rows(call, "index", cache.transpose(1, 2), torch.stack([entries, index], 2).flatten(0, 1), rows)
        return
    size = _block_size(cache)
    if "BLK" in call.cache_mode:  # an index for each block, which is filled from its start
        places = torch.arange(length, device=call.device)
        index = (index // size)[:, places // size] * size + places % size
    if call.cache_mode.endswith("NZ"):
        cache = cache.view(len(cache), -1, size, _tile(cache)).transpose(1, 2)
    write_slots(call, "index", cache, index.flatten(), rows)


def _fill(call: Call, caches: list[Tensor]) -> list[Tensor]:
    results = _compute(call)
    for cache, (_, name), values in zip(caches, _CACHES, results, strict=True):
        scale = getattr(call, name)
        _write(call, cache, values if scale is None else saturate(values * scale, torch.int8))
    return [values if call.is_output_kv else values.zero_() for values in results]


@operator("npu_kv_rmsnorm_rope_cache_v2", _plan, limits="The same, and returns the last two results")
def kv_rmsnorm_rope_cache_v2(call: Call) -> list[Tensor]:
    return _fill(call, [call.k_cache, call.ckv_cache])


@operator(
    "npu_kv_rmsnorm_rope_cache_v2_functional", lambda call: [*_plan(call), like(call.k_cache), like(call.ckv_cache)]
)
def kv_rmsnorm_rope_cache_functional(call: Call) -> list[Tensor]:
    caches = [call.k_cache.clone(), call.ckv_cache.clone()]
    return [*_fill(call, caches), *caches]


@operator(
    "npu_kv_rmsnorm_rope_cache",
    None,  # The schema hides that it writes to the caches, so tracing has to see the form that says so.
    only_delegates=True,
    limits="In place, in every `cache_mode`. Without `is_output_kv` the last two results are zero. Refused: offsets",
)
def kv_rmsnorm_rope_cache(call: Call) -> tuple[Tensor, ...]:
    arguments = torch.ops.npu.npu_kv_rmsnorm_rope_cache.default._schema.arguments
    results = torch.ops.npu.npu_kv_rmsnorm_rope_cache_v2(**{each.name: getattr(call, each.name) for each in arguments})
    return call.k_cache, call.ckv_cache, *results
