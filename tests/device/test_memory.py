"""On card 1, which the other tests leave empty."""

import gc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

MIB = 2**20


@pytest.fixture(autouse=True)
def empty_card():
    gc.collect()
    with torch.npu.device(1):
        torch.npu.empty_cache()
        torch.npu.reset_peak_memory_stats()
        assert torch.npu.memory_reserved() == 0
        yield
        torch.npu.set_per_process_memory_fraction(1.0)


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="npu")


@pytest.mark.parametrize(
    ("size", "allocated", "reserved"),
    [
        (0, 0, 0),
        (480, 512, 2 * MIB),
        (512, 1024, 2 * MIB),
        (MIB - 32, MIB, 2 * MIB),
        (MIB, MIB + 512, 20 * MIB),
        (10 * MIB, 10 * MIB + 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),  # the rest is too small to split off
    ],
)
def test_sizes_are_rounded_as_on_the_card(size, allocated, reserved):
    tensor = allocate(size)
    assert (torch.npu.memory_allocated(), torch.npu.memory_reserved()) == (allocated, reserved)
    free, total = torch.npu.mem_get_info()
    assert total - free == reserved
    del tensor
    assert (torch.npu.memory_allocated(), torch.npu.max_memory_allocated()) == (0, allocated)
    assert torch.npu.memory_reserved() == reserved


def test_results_count_and_views_do_not():
    values = torch.ones(120, device="npu")
    kept = [values + 1, values.view(2, 60), values.sort()]
    assert torch.npu.memory_allocated() == 512 * 3 + 1024
    assert kept[0].is_npu


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 3 * MIB) | st.integers(1, 30 * MIB)), max_size=40))
def test_the_books_balance(steps):
    live = []
    for frees, size in steps:
        if frees and live:
            live.pop(size % len(live))
        else:
            live.append(allocate(size))
        stats = {name.removesuffix(".all.current"): value for name, value in torch.npu.memory_stats().items()}
        assert stats["requested_bytes"] == sum(map(len, live))
        assert stats["allocation"] == len(live)
        assert stats["requested_bytes"] <= stats["allocated_bytes"]
        torch.npu.empty_cache()
        assert stats["allocated_bytes"] + stats["inactive_split_bytes"] == torch.npu.memory_reserved()
    live.clear()
    torch.npu.empty_cache()
    assert torch.npu.memory_reserved() == 0


def test_the_card_fills_up_whatever_the_host_has():
    held = allocate(60 * 2**30)
    with pytest.raises(torch.OutOfMemoryError) as refusal:
        allocate(2**30)
    assert str(refusal.value).startswith(
        "NPU out of memory. Tried to allocate 1.00 GiB (NPU 1; 60.96 GiB total capacity; 60.00 GiB already allocated; "
        "60.00 GiB current active; 978.00 MiB free; 60.00 GiB reserved in total by PyTorch)."
    )
    assert "max_split_size_mb" in str(refusal.value)
    assert torch.empty(2**30, device="npu:0").is_npu
    del held
    assert allocate(61 * 10**9).is_npu


def test_a_result_too_large_is_refused_before_it_is_computed():
    column = torch.ones(2**20, 1, device="npu")
    with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
        column * column.t()
    with pytest.raises(torch.OutOfMemoryError, match="more than 1EB memory"):
        allocate(2**60)


def test_a_fraction_caps_the_card_and_a_refusal_loses_nothing():
    torch.npu.set_per_process_memory_fraction(0.0005)
    values, out = torch.ones(4 * MIB, device="npu"), torch.empty(0, device="npu")
    with pytest.raises(torch.OutOfMemoryError, match="31.21 MiB allowed"):
        torch.add(values, 1, out=out)
    assert (out.numel(), values.sum().item(), torch.npu.memory_stats()["allocation.all.current"]) == (0, 4 * MIB, 1)


def test_streams_do_not_share_cached_blocks():
    allocate(1)
    with torch.npu.stream(torch.npu.Stream()):
        allocate(1)
    assert torch.npu.memory_reserved() == 4 * MIB


def test_raw_allocations():
    pointer = torch.npu.caching_allocator_alloc(480)
    assert torch.npu.memory_allocated() == 512
    assert "Allocated memory" in torch.npu.memory_summary()
    torch.npu.caching_allocator_delete(pointer)
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.npu.caching_allocator_delete(pointer)
    assert torch.npu.memory_allocated() == 0
