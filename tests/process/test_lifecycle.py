"""What depends on a fresh process: initialisation, forks, and the host's limits."""

from helpers import dry_run, python


def test_visible_devices_are_read_until_initialisation():
    program = """
        import os, torch
        for ids in ["0,1", "1,0", "0,0", "0, 1", "0,,1", "0,9,1", "-1", "", "1,3,5"]:
            os.environ["ASCEND_RT_VISIBLE_DEVICES"] = ids
            print(torch.npu.device_count(), end=" ")
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "1,0"
        try:
            torch.npu.set_device(0)
        except RuntimeError as error:
            print("ascending order" in str(error), end=" ")
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "4,5,6"
        torch.manual_seed(3), torch.npu.get_device_name(0), torch.npu.is_available()
        print(torch.npu.is_initialized(), torch.ones(1, device="npu:2").device, torch.npu.initial_seed(), end=" ")
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "0"
        print(torch.npu.device_count())
    """
    assert dry_run(program, "--devices", 8).stdout == "2 0 0 1 1 1 0 0 3 True False npu:2 3 3\n"


def test_a_fork_fails_only_after_initialisation():
    program = """
        import multiprocessing, torch
        def child():
            try:
                print(torch.npu.is_initialized(), torch.ones(1, device="npu").device, flush=True)
            except RuntimeError as error:
                print(torch.npu.is_initialized(), str(error).split(".")[0], flush=True)
        for _ in range(2):
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start(), process.join()
            torch.ones(1, device="npu")
    """
    assert dry_run(program).stdout == "False npu:0\nFalse Cannot re-initialize NPU in forked subprocess\n"


def test_host_memory_is_named_and_given_back():
    program = """
        import psutil, torch
        too_much = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
        byte = torch.ones(1, dtype=torch.uint8, device="npu")
        for attempt in (lambda: byte.new_ones(too_much), lambda: byte.expand(too_much) + 1):
            try:
                attempt()
            except RuntimeError as error:
                print(str(error).split(":")[1])
        before = psutil.Process().memory_info().rss
        for size in range(100, 400, 50):
            byte.new_ones(size * 2**20)
        print(torch.npu.memory_reserved() > 2**30, psutil.Process().memory_info().rss - before < 2**26)
    """
    assert dry_run(program, "--memory", "16T").stdout == " host memory ran out, not the card's\n" * 2 + "True True\n"


def test_fragmentation_and_its_cure():
    program = """
        import torch
        blocks = [torch.empty(2**20, device="npu") for _ in range(12)]
        del blocks[::2]
        print(torch.empty(6 * 2**20, device="npu").device)
    """
    assert "NPU out of memory" in dry_run(program, "--memory", "64M", status=1).stderr
    cured = dry_run(program, "--memory", "64M", env={"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True,page_size:1g"})
    assert cured.stdout == "npu:0\n" and "not modelled" in cured.stderr and "page_size" in cured.stderr


def test_notices_come_once_and_bypass_warnings():
    program = "import torch; torch.npu.FloatTensor(1), torch.npu.IntTensor(1)"
    notices = dry_run(program, env={"PYTHONWARNINGS": "error::UserWarning:__main__"}).stderr
    assert (notices.count("no longer recommended"), notices.count("padding")) == (1, 1)
    assert "Warning" not in dry_run(program, env={"TORCH_NPU_WARNING_DISABLE": 1}).stderr


def test_backward_follows_the_thread_count():
    program = """
        import torch
        leaf = torch.ones(1, device="npu", requires_grad=True)
        leaf.register_hook(lambda _: print(torch.get_num_threads(), end=" "))
        for threads in (2, 1, 3):
            torch.set_num_threads(threads)
            (leaf * 2).backward()
    """
    assert dry_run(program).stdout == "2 1 3 "


def test_backward_leaves_no_thread_working_at_exit():
    program = """
        import threading, torch
        leaf = torch.ones(1, device="npu", requires_grad=True)
        leaf.register_hook(lambda _: print(threading.current_thread().name))
        (leaf * leaf).backward()
    """
    assert dry_run(program).stdout == "MainThread\n"


def test_an_untested_torch_gets_one_notice_and_a_try():
    program = """
        import subprocess, sys
        job = '''
        import drynpu.torch_install as install
        install.NEWEST_TORCH = "2.6"
        import drynpu
        drynpu.activate()
        import torch
        print((torch.ones(1, device="npu") + 1).device)
        '''
        exec(job)
        subprocess.run([sys.executable, "-c", job], check=True)
    """
    done = python(program)
    assert done.stdout.split() == ["npu:0"] * 2 and done.stderr.count("the newest tested with drynpu") == 1


def test_a_random_operator_may_be_the_first_use_of_the_device():
    assert dry_run("import torch; print(torch.ops.aten.rand([2], device='npu').device)").stdout == "npu:0\n"
