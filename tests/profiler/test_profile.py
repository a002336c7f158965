import csv
import gc
import itertools
import json
import re
import threading
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch

import torch_npu
from torch_npu import profiler
from torch_npu.npu.mstx import mstx
from torch_npu.profiler import ProfilerAction, ProfilerActivity, _ExperimentalConfig, profile, schedule
from torch_npu.profiler.profiler import analyse

handler = profiler.tensorboard_trace_handler


def work():
    result = torch.mm(torch.ones(2, 3, device="npu"), torch.ones(3, 4, device="npu"))
    assert result.is_npu


def read_trace(path):
    """Checks what the Trace Event Format asks for, and that each thread's spans nest, as Perfetto needs."""
    events = json.loads(Path(path).read_text(), parse_constant=pytest.fail)
    threads = defaultdict(list)
    for event in events:
        assert event["ph"] in "XiCM" and isinstance(event["name"], str) and isinstance(event["args"], dict)
        assert type(event["pid"]) is type(event["tid"]) is int
        assert event["ph"] == "M" or type(event["ts"]) is int
        if event["ph"] == "X":
            assert event["dur"] >= 0
            threads[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    for spans in threads.values():
        assert not any(a < c < b < d for (a, b), (c, d) in itertools.combinations(sorted(spans), 2))
    assert any(event["name"] == "process_name" and "host time" in event["args"]["name"] for event in events)
    return events


def exported(prof, category=None):
    prof.export_chrome_trace("trace.json")
    return [event for event in read_trace("trace.json") if category in (None, event.get("cat"))]


def names(events):
    return Counter(event["name"] for event in events)


def named(events, name):
    (event,) = (event for event in events if event["name"] == name)
    return event


def rows(name):
    (path,) = Path().glob(f"**/*_ascend_pt/ASCEND_PROFILER_OUTPUT/{name}")
    return list(csv.DictReader(path.read_text().splitlines(keepends=True)))


def test_each_operator_appears_once():
    x = torch.ones(4, 4, device="npu")
    with profile() as prof:
        y = torch_npu.npu_rms_norm(torch.mm(x, x).cumsum(0).sigmoid(), x[0])[0]
    counts = names(exported(prof))
    assert y.is_npu and [counts[f"aten::{name}"] for name in ("mm", "cumsum", "sigmoid")] == [1, 1, 1]
    assert counts["npu::npu_rms_norm"] == 1 and not any("drynpu::" in name for name in counts)
    assert [path.name for path in Path().iterdir()] == ["trace.json"]


def test_it_says_once_that_time_is_the_hosts_and_what_it_cannot_measure(capsys):
    config = _ExperimentalConfig(profiler.ProfilerLevel.Level1, profiler.AiCMetrics.Memory, l2_cache=True)
    for _ in range(2):
        with profile(experimental_config=config):
            work()
    out, err = capsys.readouterr()
    assert not out and err.count("host time") == err.count("nothing to measure") == 1
    assert "profiler_level, aic_metrics, l2_cache." in err


@pytest.mark.filterwarnings("ignore:Profiler won't be using warmup")
def test_schedules_agree_with_torchs():
    for wait, warmup, repeat, skip_first, skip_first_wait in itertools.product((0, 2), repeat=5):
        counts = {"wait": wait, "warmup": warmup, "repeat": repeat, "skip_first": skip_first, "active": 2}
        ours, theirs = (make(**counts, skip_first_wait=skip_first_wait) for make in (schedule, torch.profiler.schedule))
        assert [ours(step).name for step in range(20)] == [theirs(step).name for step in range(20)]


def test_a_bad_count_is_corrected_and_named(capsys):
    assert schedule(-1, 0)(0) is ProfilerAction.RECORD_AND_SAVE
    assert re.findall(r"Invalid parameter (\w+)", capsys.readouterr().err) == ["wait", "active"]


def test_each_cycle_gets_a_folder_with_its_own_steps():
    with profile(schedule=schedule(1, 2, warmup=1, repeat=2), on_trace_ready=handler("out", "rank0")) as prof:
        for _ in range(10):
            work()
            prof.step()
    folders = sorted(Path("out").iterdir())
    assert all(re.fullmatch(r"rank0_\d+_\d{17}_ascend_pt", folder.name) for folder in folders)
    assert Path(prof.prof_if.prof_path).samefile(folders[-1])
    for folder, steps in zip(folders, [(2, 3), (6, 7)], strict=True):
        counts = names(read_trace(folder / "ASCEND_PROFILER_OUTPUT/trace_view.json"))
        assert [name for name in counts if "Step" in name] == [f"ProfilerStep#{step}" for step in steps]
        assert counts["aten::mm"] == 2
        views = {path.name for path in (folder / "ASCEND_PROFILER_OUTPUT").iterdir()}
        assert views == {"trace_view.json", "operator_details.csv", "analyse.done"}


def test_operator_details_hold_shapes_stacks_and_no_card_time():
    prof = profile(record_shapes=True, with_stack=True, on_trace_ready=handler("out"))
    with prof, torch.profiler.record_function('=1+"好"'):
        work()
    table = {row["Name"]: row for row in rows("operator_details.csv")}
    mm, outer = table["aten::mm"], table['\'=1+"好"']
    assert mm["Input Shapes"] == "2,3;3,4" and mm["Call Stack"].split(";")[0].endswith(": work")
    assert {value for name, value in mm.items() if name.startswith("Device")} == {"0"}
    inner_time = float(outer["Host Total Duration(us)"]) - float(outer["Host Self Duration(us)"])
    assert inner_time >= float(mm["Host Total Duration(us)"]) > 0
    assert '=1+"好"' in names(read_trace(next(Path().glob("out/*/*/trace_view.json"))))


def test_modules_and_stacks():
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 64)).npu(), torch.ones(64, 64, device="npu")
    with profile(with_stack=True, with_modules=True) as prof:
        model(x)
    hierarchy = named(exported(prof), "aten::addmm")["args"]["Module Hierarchy"]
    assert re.findall(r"nn.Module: ([A-Za-z]+)", hierarchy) == ["Linear", "Sequential"]
    prof.export_stacks("stacks.txt")
    lines = Path("stacks.log").read_text().splitlines()
    assert lines and all(re.fullmatch(r".+;.*linear.py\(\d+\): forward \d+", line) for line in lines)
    prof.export_stacks("card.log", "self_npu_time_total")
    assert Path("card.log").read_text() == ""


def test_analysis_can_wait_and_survives_a_damaged_recording(capsys):
    with profile(schedule=schedule(0, 1, repeat=2), on_trace_ready=handler("out", analyse_flag=False)) as prof:
        for _ in range(2):
            work()
            prof.step()
    assert not list(Path().glob("out/*/ASCEND_PROFILER_OUTPUT"))
    min(Path().glob("out/*/FRAMEWORK/*")).write_text("{")
    analyse("out")
    assert [row["Name"] for row in rows("operator_details.csv")].count("aten::mm") == 1
    analyse("nowhere")
    err = capsys.readouterr().err
    assert "cannot read" in err and "nowhere does not exist" in err


def test_metadata_rank_and_the_work_path(monkeypatch, capsys):
    monkeypatch.setenv("ASCEND_WORK_PATH", "work")
    monkeypatch.setenv("RANK", "3")
    with profile(on_trace_ready=handler(), custom_trace_id_callback=lambda: "run-7") as prof:
        prof.add_metadata("note", 'say "hi"')
        prof.add_metadata_json("sizes", "[1, 2]")
        prof.add_metadata_json("broken", "[1,")
        prof.add_metadata("number", 1)
    (folder,) = Path("work/profiling_data").iterdir()
    saved = json.loads((folder / "profiler_metadata.json").read_text())
    assert saved == {"note": 'say "hi"', "sizes": [1, 2], "trace_id": "run-7"} and prof.get_trace_id() == "run-7"
    assert json.loads((folder / "profiler_info_3.json").read_text())["rank_id"] == "3"
    assert capsys.readouterr().err.count("failed") == 2


def test_what_the_vendors_lacks_is_not_offered():
    for name in ("key_averages", "events", "toggle_collection_dynamic", "preset_metadata_json", "profiler"):
        assert not hasattr(profile(), name)
    assert not hasattr(ProfilerActivity, "CUDA") and not hasattr(profiler, "record_function")
    with pytest.raises(TypeError, match="acc_events"):
        profile(acc_events=True)


def test_trouble_is_reported_and_the_job_goes_on(capsys):
    Path("file").write_text("kept")
    assert handler("file") is None
    with profile(on_trace_ready=lambda prof: prof.key_averages()) as outer:
        outer.export_chrome_trace("early.json")
        with profile():
            work()
    outer.export_chrome_trace("file/trace.json")
    outer.export_stacks("stacks.log")
    outer.export_memory_timeline("memory.json")
    outer.step()
    err = capsys.readouterr().err
    causes = ["not a folder", "nothing has been recorded", "another profiler", "key_averages", "cannot write"]
    assert [
        cause for cause in [*causes, "with_stack=True", "profile_memory=True", "no effect"] if cause not in err
    ] == []
    assert names(exported(outer))["aten::mm"] == 1 and Path("file").read_text() == "kept"


def test_an_error_in_the_block_passes_and_the_profiler_stops():
    with pytest.raises(ZeroDivisionError), profile(schedule=schedule(0, 5)) as prof:
        work()
        raise ZeroDivisionError
    assert not torch.autograd._profiler_enabled() and names(exported(prof))["aten::mm"] == 1


def test_a_profile_that_is_dropped_while_it_runs_keeps_its_trace():
    prof = profile(on_trace_ready=handler("out"))
    prof.start()
    work()
    del prof
    assert "aten::mm" in [row["Name"] for row in rows("operator_details.csv")]


def test_dynamic_profiling_refuses_by_name():
    with pytest.raises(NotImplementedError, match="dynamic_profile.init"):
        profiler.dynamic_profile.init("config")


def test_a_child_thread_is_recorded_if_it_asks():
    def child(asks):
        if asks:
            profile.enable_profiler_in_child_thread(record_shapes=True)
        work()
        profile.disable_profiler_in_child_thread()

    with profile() as prof:
        work()
        for asks in (True, False):
            thread = threading.Thread(target=child, args=[asks])
            thread.start()
            thread.join()
        work()
    first, childs, last = sorted((e for e in exported(prof) if e["name"] == "aten::mm"), key=lambda e: e["ts"])
    assert first["tid"] == last["tid"] != childs["tid"] and childs["args"]["Input Dims"] == "2,3;3,4"


def test_garbage_collections_are_recorded_on_request():
    callbacks = list(gc.callbacks)
    with profile(experimental_config=_ExperimentalConfig(gc_detect_threshold=0)) as prof:
        gc.collect(0)
    assert exported(prof, "GC") and gc.callbacks == callbacks


def test_mstx_ranges_surround_their_operators():
    @mstx.mstx_range("decorated", domain="train")
    def failing():
        raise KeyError

    with profile(experimental_config=_ExperimentalConfig(mstx=True)) as prof:
        mstx.mark("mark", torch.npu.current_stream())
        first, second = mstx.range_start("first"), mstx.range_start("second")
        work()
        mstx.range_end(first)
        with mstx.annotate("block"):
            assert [mstx.range_push("a"), mstx.range_push("b"), *(mstx.range_pop() for _ in range(3))] == [
                0,
                1,
                1,
                0,
                -1,
            ]
        mstx.range_end(second)
        with pytest.raises(KeyError):
            failing()
        mstx.range_start("left open")
    events = exported(prof)
    assert set(names(exported(prof, "mstx"))) == {
        "mark",
        "first",
        "second",
        "block",
        "a",
        "b",
        "decorated",
        "left open",
    }
    span, mm = named(events, "first"), named(events, "aten::mm")
    assert span["ts"] <= mm["ts"] <= mm["ts"] + mm["dur"] <= span["ts"] + span["dur"]
    decorated = named(events, "decorated")
    assert decorated["args"] == {"domain": "train"}
    assert decorated["ts"] + decorated["dur"] <= named(events, "left open")["ts"]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, set()),
        ({"profiler_level": "Level_none"}, {"default", "io"}),
        ({"mstx": True, "mstx_domain_include": ["io"]}, {"io"}),
        ({"msprof_tx": True, "mstx_domain_exclude": ["io"]}, {"default"}),
    ],
)
def test_the_config_picks_mstx_domains(options, kept):
    with profile(activities=[ProfilerActivity.NPU], experimental_config=_ExperimentalConfig(**options)) as prof:
        work()
        for domain in ("default", "io"):
            mstx.mark(domain, domain=domain)
    assert set(names(exported(prof, "mstx"))) == kept and not exported(prof, "cpu_op")


def test_mstx_outside_a_profile_and_with_bad_arguments():
    assert (mstx.range_start("idle"), mstx.range_push("idle"), mstx.range_pop()) == (0, -1, -1)
    for cause, call in {"message": lambda: mstx.mark(""), "stream": lambda: mstx.range_start("a", 1)}.items():
        with pytest.warns(UserWarning, match=f"Invalid {cause}"):
            call()


def test_torchs_own_profiler_sees_each_operator_once():
    with torch.profiler.profile(record_shapes=True) as prof:
        work()
    (mm,) = (event for event in prof.events() if event.name == "aten::mm")
    assert mm.input_shapes == [[2, 3], [3, 4]] and mm.cpu_time_total > 0 == mm.device_time_total


@pytest.mark.parametrize("option", ["with_stack", "with_modules"])
def test_code_that_is_freed_during_the_recording_keeps_its_names(option):
    def define(file):
        scope = {"work": work}
        exec(compile("def function(): work()", file + ".py", "exec"), scope)
        return scope.pop("function")

    older = [define(f"older_{number}") for number in range(20)]
    with profile(**{option: True}) as prof:
        for number in range(20):
            older.pop()()
            define(f"newer_{number}")()
        reused = [bytes([255]) * size for size in range(20, 60) for _ in range(500)]
    prof.export_chrome_trace("trace.json")
    del reused
    counts = names(read_trace("trace.json"))
    assert counts["aten::mm"] == 40
    functions = {f"{age}_{number}.py(1): function" for age in ("older", "newer") for number in range(20)}
    assert option == "with_modules" or functions <= set(counts)
