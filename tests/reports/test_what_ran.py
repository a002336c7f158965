import os
from pathlib import Path

import pytest

PROGRAM = """
    import os, threading, torch, torch_npu, torch.distributed as dist
    x = torch.arange(8.0).view(1, 1, 2, 4).npu()
    for _ in range(3):
        torch_npu.npu_rms_norm(x, x[0, 0, 0])
    x.cos(), torch.nn.functional.scaled_dot_product_attention(x, x, x), x[0, 0, 0, 0].item()
    threads = [threading.Thread(target=lambda: [x + x for _ in range(1000)]) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(x), dist.all_reduce(x), dist.broadcast(x, 0)
    os.kill(os.getpid(), 9)
"""


def test_each_call_is_counted_once_and_a_crash_loses_none(project):
    done = project.run(PROGRAM, "--report", "page.html", status=-9)
    assert project.report()["exercised"] == {
        "fused_operators": {"npu_rms_norm": 3},
        "collectives": {"all_reduce": 2, "broadcast": 1},
        "other_operators": 4002,
    }
    assert done.stderr.endswith(
        "; ran 3 fused operator calls (npu_rms_norm 3), 3 collectives (all_reduce 2, broadcast 1), "
        "4,002 other operator calls\n"
    )
    assert "<code>npu_rms_norm</code><td>3" in Path("page.html").read_text()


def test_moving_a_tensor_is_not_computing(project):
    program = "import torch; torch.empty(1, device='npu'); (torch.ones(2) + 1).npu().view(1, 2).cpu()"
    assert "--require-npu demands" in project.run(program, "--require-npu", status=1).stderr


def test_pytest_requires_the_npu_too(project):
    project.write("test_it.py", "def test(): pass")
    assert "--drynpu-require-npu demands" in project.pytest(env={"DRYNPU_REQUIRE_NPU": 1}, status=1).stdout
    project.write("test_it.py", "def test(): record.count_call('other_operators')")
    assert "ran 1 operator call" in project.pytest("--drynpu-require-npu").stdout


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_compiled_code_counts_when_it_runs_and_not_when_it_is_traced(project, backend):
    program = f"""
        import torch, torch_npu
        x = torch.ones(2, 4).npu()
        function = torch.compile(lambda x: torch_npu.npu_rms_norm(x, x[0])[0] + 1, backend={backend!r})
        function(x), function(x)
    """
    project.run(program, "--require-npu", env={"TORCHINDUCTOR_CACHE_DIR": os.path.abspath("cache")})
    expected = {"fused_operators": {"npu_rms_norm": 2}, "collectives": {}, "other_operators": 2}
    assert project.report()["exercised"] == expected


@pytest.mark.slow
def test_an_error_of_the_core_spells_an_option_as_pytest_does(project):
    project.write("test_it.py", "import torch\ndef test(): torch.ones(1, device='npu:1')")
    assert "--drynpu-devices or DRYNPU_DEVICES" in project.pytest(status=1).stdout
