"""On card 1, which the other tests leave empty."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_npu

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


@pytest.mark.parametrize("count", [20, 150])  # the ledger keeps many free blocks in another way than a few
@settings(max_examples=10)
@given(random=st.randoms(use_true_random=True))
def test_a_request_takes_the_smallest_hole_that_fits(count, random):
    def block_of(units):
        return allocate(units * 512 - 32)

    def free_blocks():
        (segment,) = [each for each in torch.npu.memory_snapshot() if each["device"] == 1]
        return [block["size"] // 512 for block in segment["blocks"] if block["state"] == "inactive"]

    blocks = [block_of(random.randint(1, 12)) for _ in range(2 * count)]
    del blocks[::2]
    for _ in range(count):
        units, expected = random.randint(1, 12), free_blocks()
        best = expected.index(min(size for size in expected if size >= units))  # of equals, the first
        expected[best] -= units
        blocks.append(block_of(units))
        assert free_blocks() == list(filter(None, expected))
    blocks.clear()
    assert free_blocks() == [2 * MIB // 512]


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


@pytest.fixture
def history():
    torch.npu.memory._record_memory_history()
    yield lambda: torch.npu.memory._snapshot()["device_traces"][1]
    torch.npu.memory._record_memory_history(None)


@pytest.fixture(params=["False", "True"], ids=["fixed", "expandable"])
def any_segments(request):
    torch.npu.memory._set_allocator_settings(f"expandable_segments:{request.param}")
    yield
    torch.npu.memory._set_allocator_settings("expandable_segments:False")


def own_segments():
    return [segment for segment in torch.npu.memory_snapshot() if segment["device"] == 1]


def test_a_snapshot_adds_up_to_the_statistics(any_segments):
    tensors = [allocate(size) for size in (1, 700, MIB, 3 * MIB, 5 * MIB, 30 * MIB)]
    del tensors[1::2]
    stats = torch.npu.memory_stats()
    for field, stat in (("total", "reserved"), ("allocated", "allocated"), ("requested", "requested")):
        assert sum(segment[f"{field}_size"] for segment in own_segments()) == stats[f"{stat}_bytes.all.current"]
    blocks = [block for segment in own_segments() for block in segment["blocks"]]
    assert sorted(block["requested_size"] for block in blocks if block["state"] != "inactive") == [1, MIB, 5 * MIB]
    assert all(left["address"] + left["size"] <= right["address"] for left, right in pairwise(blocks))


def test_the_kind_of_segment_can_change_while_tensors_live():
    fixed = allocate(3 * MIB)
    torch.npu.memory._set_allocator_settings("expandable_segments:True")
    expandable = allocate(3 * MIB)
    torch.npu.empty_virt_addr_cache()
    torch.npu.memory._set_allocator_settings("expandable_segments:False")
    assert torch.npu.memory_reserved() == 40 * MIB
    del fixed, expandable
    torch.npu.empty_cache()
    assert torch.npu.memory_reserved() == 0
    with pytest.raises(RuntimeError, match="expandable_segments"):
        torch.npu.empty_virt_addr_cache()


def test_history_holds_each_event_with_its_stack(history):
    tensor = allocate(1000)
    assert own_segments()[0]["blocks"][0]["frames"][0]["name"] == "allocate"
    del tensor
    torch.npu.empty_cache()
    with pytest.raises(torch.OutOfMemoryError):
        allocate(2**40)
    actions = ["segment_alloc", "alloc", "free_requested", "free_completed", "segment_free", "oom"]
    assert [entry["action"] for entry in history()] == actions
    _, allocated, freed, *_, refused = history()
    assert (allocated["addr"], allocated["size"]) == (freed["addr"], 1000)
    assert allocated["frames"][0]["filename"] == __file__
    assert freed["frames"][0]["name"] == "test_history_holds_each_event_with_its_stack"
    assert refused["device_free"] == torch.npu.mem_get_info()[0]


def test_history_keeps_only_what_was_asked_for(history):
    torch.npu.memory._record_memory_history(context="alloc", max_entries=3)
    for size in (1, 2):
        allocate(size)
    assert [(entry["size"], bool(entry["frames"])) for entry in history()] == [(2, True), (2, False), (2, False)]
    torch.npu.memory._record_memory_history(None)
    allocate(1)
    assert history() == []
    with pytest.raises(RuntimeError, match="expected context"):
        torch.npu.memory._record_memory_history(context="some")


def test_torchs_viewer_reads_a_dump(any_segments, history, tmp_path):
    from torch.cuda import _memory_viz

    odd_name = 'a "b"\\\t\u6a21.py'
    kept = eval(compile("allocate(3 * MIB)", odd_name, "eval"))
    allocate(10)
    torch.npu.memory._dump_snapshot(tmp_path / "dump.pickle")
    snapshot = pickle.loads((tmp_path / "dump.pickle").read_bytes())
    assert odd_name in _memory_viz.memory(snapshot, format_flamegraph=str)
    assert "total_reserved" in _memory_viz.segsum(snapshot)
    assert "3.0MiB" in _memory_viz.trace(snapshot)
    assert "<html" in _memory_viz.trace_plot(snapshot)
    assert kept.is_npu and [path.name for path in tmp_path.iterdir()] == ["dump.pickle"]


def test_a_pool_keeps_its_memory_to_itself(any_segments):
    pool = torch.npu.MemPool()
    with torch.npu.use_mem_pool(pool):
        assert pool.use_count() == 2
        allocate(30 * MIB)
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(torch.empty, 1, device="npu:1").result()
    allocate(30 * MIB)
    torch.npu.empty_cache()
    assert [(segment["segment_pool_id"], segment["total_size"]) for segment in pool.snapshot()] == [(pool.id, 32 * MIB)]
    assert torch.npu.memory_reserved() == 32 * MIB
    del pool
    assert torch.npu.memory_reserved() == 0


def test_pinned_memory_is_counted_in_powers_of_two():
    def current():
        stats = torch.npu.host_memory_stats_as_nested_dict()
        return torch.tensor([stats["active_bytes"]["current"], stats["allocated_bytes"]["current"]])

    torch.npu.host_empty_cache()
    before = current()
    pinned = torch.empty(3000, dtype=torch.uint8).pin_memory()
    assert (current() - before).tolist() == [4096, 4096]
    del pinned
    assert (current() - before).tolist() == [0, 4096]
    torch.npu.host_empty_cache()
    torch.npu.reset_peak_host_memory_stats()
    torch.npu.reset_accumulated_host_memory_stats()
    stats = torch.npu.host_memory_stats()
    assert (stats["allocated_bytes.peak"], stats["num_host_alloc"]) == (before[1], 0)


def test_registered_host_memory_is_pinned():
    tensor, runtime = torch.ones(20), torch.npu.npurt()
    assert runtime.npuHostRegister(tensor.data_ptr(), tensor.nbytes, 0) == 0 and tensor.is_pinned()
    assert runtime.npuHostUnregister(tensor.data_ptr()) == 0 and not tensor.is_pinned()
    assert runtime.npuHostUnregister(tensor.data_ptr()) != 0


def test_a_weak_reference_shares_memory_and_does_not_keep_it_allocated():
    tensor = torch.arange(6.0, device="npu")
    weak = torch_npu._C._weak_ref_tensor(tensor[1::2])
    tensor += 1
    assert weak.data_ptr() == tensor[1:].data_ptr()
    del tensor
    assert torch.npu.memory_allocated() == 0
    assert weak.device == torch.device("npu:1") and weak.tolist() == [2, 4, 6]


def test_a_tensor_can_be_built_on_an_address():
    tensor = torch.arange(4.0, device="npu")
    storage = torch_npu._C._construct_storage_from_data_pointer(tensor.data_ptr(), tensor.device, tensor.nbytes)
    layout = {"dtype": tensor.dtype, "size": (2,), "stride": (2,), "storage_offset": 1}
    torch_npu._C._construct_NPU_Tensor_From_Storage_And_Metadata(layout, storage).zero_()
    assert tensor.tolist() == [0, 0, 2, 0]
