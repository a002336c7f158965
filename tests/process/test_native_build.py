"""With a one-line library, which goes through the same steps as the device's."""

import os
import signal
import subprocess
import sys
import time

import pytest

from helpers import PLAIN_ENVIRONMENT, python

LOAD = """
from pathlib import Path
from drynpu.native_build import NativeLibrary
print(NativeLibrary("tiny", Path("source").resolve()).load().answer())
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "source").mkdir()
    write_source(tmp_path, 42)


def write_source(folder, answer):
    code = f'extern "C" __attribute__((visibility("default"))) int answer() {{ return {answer}; }}'
    (folder / "source/tiny.cpp").write_text(code)


def load(status=0, **env):
    return python(LOAD, env={"DRYNPU_CACHE_DIR": "cache", **env}, status=status)


def start(**env):
    return subprocess.Popen(
        [sys.executable, "-c", LOAD],
        env={**PLAIN_ENVIRONMENT, "DRYNPU_CACHE_DIR": "cache", **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def test_it_builds_once_then_needs_no_compiler_until_the_source_changes(tmp_path):
    assert "building" in load().stderr
    warm = load(CXX="/no/such/compiler")
    assert (warm.stdout, warm.stderr) == ("42\n", "")
    write_source(tmp_path, 43)
    assert load().stdout == "43\n"


def test_eight_processes_at_once_build_once():
    outputs = [process.communicate(timeout=300) for process in [start() for _ in range(8)]]
    assert [out for out, _ in outputs] == ["42\n"] * 8
    assert sum("this happens once" in err for _, err in outputs) == 1


def test_a_killed_build_blocks_nobody(tmp_path):
    compiler = tmp_path / "stuck"
    compiler.write_text('#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done\necho half > "$2"\nsleep 100\n')
    compiler.chmod(0o755)
    victim = start(CXX=str(compiler))
    while victim.poll() is None and not list(tmp_path.glob("cache/*/library.so")):
        time.sleep(0.05)
    victim.kill()  # its compiler lives on
    try:
        done = load()
        assert done.stdout == "42\n" and "waiting" not in done.stderr
    finally:
        os.killpg(victim.pid, signal.SIGKILL)
        victim.communicate()
    (abandoned,) = tmp_path.glob("cache/*.building")
    mine = [tmp_path / "cache" / name / "library.so" for name in ("building-footprints", "a.building")]
    for path in mine:
        path.parent.mkdir()
        path.touch()
    for folder in (abandoned, *(path.parent for path in mine)):
        os.utime(folder, (0, 0))
    write_source(tmp_path, 43)
    load()
    assert not abandoned.exists() and all(path.exists() for path in mine)


def test_a_waiter_waits_for_as_long_as_the_builder_lives(tmp_path):
    compiler = tmp_path / "slow"
    compiler.write_text('#!/bin/sh\nwhile [ ! -e go ]; do sleep 0.05; done\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    builder = start(CXX=str(compiler))
    assert "building" in builder.stderr.readline()
    # Each pause of the waiter takes it a day, and the tenth lets the builder finish.
    clock = """if True:
        import pathlib, time
        days, sleep = [], time.sleep
        time.perf_counter = time.monotonic = lambda: 86400.0 * len(days)
        time.sleep = lambda seconds: (days.append(sleep(seconds)), len(days) == 10 and pathlib.Path("go").touch())
    """
    try:
        waiter = python(clock + LOAD, env={"DRYNPU_CACHE_DIR": "cache"})
    finally:
        (tmp_path / "go").touch()
        builder.communicate()
    assert waiter.stdout == "42\n" and "waiting" in waiter.stderr and "happens once" not in waiter.stderr


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:4000], lambda data: data[::-1]])
def test_a_corrupt_cache_is_rebuilt(damage, tmp_path):
    load()
    for path in (tmp_path / "cache").iterdir():
        path.write_bytes(damage(path.read_bytes()))
    done = load()
    assert done.stdout == "42\n" and "building" in done.stderr


def test_a_cache_that_cannot_be_written_is_replaced(tmp_path):
    (tmp_path / "cache").write_text("a file stops even root")
    done = load(TMPDIR=tmp_path)
    assert done.stdout == "42\n" and "cannot write the cache" in done.stderr
    assert load(TMPDIR=tmp_path).stderr == ""


def test_a_failing_compiler_is_quoted_and_leaves_no_library(tmp_path):
    write_source(tmp_path, "undeclared")
    assert "could not build the tiny library" in load(status=1).stderr
    assert not list(tmp_path.glob("cache/**/*.so"))
