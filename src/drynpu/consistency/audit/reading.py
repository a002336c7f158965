"""Scans files within limits. A user's are scanned in child processes, so that no file can take the audit down."""

from __future__ import annotations

import contextlib
import gc
import marshal
import os
import queue
import resource
import signal
import stat
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import decode_source
from pathlib import Path
from typing import NamedTuple

from drynpu.consistency.audit.scan import scan
from drynpu.errors import DrynpuError

# For one file. The largest of PyTorch's suite has 1 MiB, and takes 2 s, 130 MiB and 1 MiB of the index.
MAX_FILE_SIZE = 8 * 2**20
MAX_SECONDS = 15
MAX_MEMORY = 512 * 2**20
MAX_FACTS_SIZE = 16 * 2**20
_BYTES_PER_PROCESS = 2**20  # below it, another process costs more than it saves
_MAX_PROCESSES = 4
_CHILD = f"import sys; sys.path.append(sys.argv[1]); import {__name__} as reading; reading.serve(float(sys.argv[2]))"

File = tuple[str, str, str]  # its path, the index's root, and its name under the index's folder


class Scanned(NamedTuple):
    problem: str = ""
    tests: int = 0
    symbols: bytes = marshal.dumps(({}, []))
    uses: tuple[tuple[str, bytes], ...] = ()
    is_final: bool = True  # scanning it again would end the same way


def read_source(path: str) -> str:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("not a regular file")
    if status.st_size > MAX_FILE_SIZE:
        raise ValueError(f"larger than {MAX_FILE_SIZE // 2**20} MiB")
    source = Path(path).read_bytes()
    try:
        source.decode()
    except UnicodeDecodeError:
        if b"coding" not in source[:200]:  # saved by a Windows editor
            source = source.decode("utf-16" if source[:2] in (b"\xff\xfe", b"\xfe\xff") else "gb18030").encode()
    return decode_source(source)


def scan_here(file: File) -> Scanned:
    # A syntax tree has no cycles, and collecting while one grows takes a third of the time.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        facts = scan(read_source(file[0]), *file[1:])
        symbols = marshal.dumps(({name: tuple(symbol) for name, symbol in facts.symbols.items()}, facts.stars))
        uses = tuple((name, marshal.dumps([tuple(use) for use in uses])) for name, uses in facts.uses.items())
    except RecursionError:
        return Scanned("nested too deeply")
    except (MemoryError, SystemError):  # the parser reports its own stack's overflow, and a failed allocation, as these
        return Scanned(f"nested too deeply, or needs more than {MAX_MEMORY // 2**20} MiB of memory")
    except (OSError, SyntaxError, ValueError, LookupError) as error:
        return Scanned((getattr(error, "strerror", None) or str(error))[:300])
    finally:
        if was_enabled:
            gc.enable()
    if len(symbols) + sum(len(name) + len(blob) for name, blob in uses) > MAX_FACTS_SIZE:
        return Scanned(f"needs more than {MAX_FACTS_SIZE // 2**20} MiB of the index")
    return Scanned("", facts.tests, symbols, uses)


def serve(seconds: float) -> None:
    """The child: answers each file on its standard input, until that ends."""
    for limit, value in ((resource.RLIMIT_AS, MAX_MEMORY), (resource.RLIMIT_CORE, 0)):
        with contextlib.suppress(ValueError, OSError):  # it is lower already
            resource.setrlimit(limit, (value, value))
    answer = Scanned()  # the first says that it is ready
    with contextlib.suppress(EOFError):
        while True:
            marshal.dump(tuple(answer), sys.stdout.buffer)
            sys.stdout.buffer.flush()
            file = marshal.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, seconds)  # with no handler, it ends the parser's C code too
            answer = scan_here(file)


class _Child:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def scan(self, file: File) -> Scanned:
        is_new = self._process is None
        command = [sys.executable, "-I", "-S", "-c", _CHILD, str(Path(__file__).parents[3]), str(MAX_SECONDS)]
        pipe = subprocess.PIPE
        process = self._process = self._process or subprocess.Popen(command, -1, None, pipe, pipe, subprocess.DEVNULL)
        assert process.stdin and process.stdout
        try:
            if is_new:
                marshal.load(process.stdout)
                is_new = False
            marshal.dump(file, process.stdin)
            process.stdin.flush()
            return Scanned(*marshal.load(process.stdout))
        except (EOFError, OSError):
            status = process.wait()
            self.close()
        if is_new:
            raise DrynpuError(f"cannot start {sys.executable} to read the tests: it ended with status {status}.")
        if status == -signal.SIGPROF:
            return Scanned(f"takes more than {MAX_SECONDS:g} s to read")
        return Scanned("it crashed the parser", is_final=status in (-signal.SIGSEGV, -signal.SIGABRT))

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()


def scan_in_children(files: list[File], size: int) -> Iterator[Scanned]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    children = [_Child() for _ in range(min(cores, _MAX_PROCESSES, 1 + size // _BYTES_PER_PROCESS))]
    idle: queue.SimpleQueue[_Child] = queue.SimpleQueue()
    for child in children:
        idle.put(child)

    def scan_one(file: File) -> Scanned:
        child = idle.get()
        try:
            return child.scan(file)
        finally:
            idle.put(child)

    threads = ThreadPoolExecutor(len(children))
    try:
        yield from threads.map(scan_one, files)
    finally:
        threads.shutdown(cancel_futures=True)
        for child in children:
            child.close()
