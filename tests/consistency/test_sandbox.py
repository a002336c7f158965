"""Nothing here is aimed at another machine: a hook beneath the guard ends whatever gets past it."""

import socket

from helpers import python

PRELUDE = """
import os, socket, subprocess, sys, urllib.request
from drynpu.consistency.worker import sandbox
sandbox.enter(os.getcwd())

class GotPast(BaseException):
    pass

def beneath(event, arguments):
    if event.startswith("socket.") and ("192.0.2.1" in str(arguments) or ".invalid" in str(arguments)):
        raise GotPast(event)

sys.addaudithook(beneath)

def is_refused(action):
    try:
        action()
    except OSError as error:
        return sandbox.REFUSED in str(error)
    return False
"""


def test_outbound_connections_are_refused_and_loopback_is_open(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        program = f"""
assert is_refused(lambda: socket.socket().connect(("192.0.2.1", 80)))
assert is_refused(lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"", ("192.0.2.1", 53)))
assert is_refused(lambda: socket.getaddrinfo("host.invalid", 80))
assert is_refused(lambda: urllib.request.urlopen("https://host.invalid/"))
socket.create_connection(("localhost", {server.getsockname()[1]})).close()
child = "import sys; sys.audit('socket.getaddrinfo', 'host.invalid', 80)"
assert sandbox.REFUSED in subprocess.run([sys.executable, "-c", child], capture_output=True, text=True).stderr
"""
        python(PRELUDE + program, cwd=tmp_path)


def test_a_store_is_guarded_though_it_connects_from_cpp(tmp_path):
    mock = """
import sys, types
class TCPStore:
    def __init__(self, host_name): pass
sys.modules["torch._C._distributed_c10d"] = types.SimpleNamespace(TCPStore=TCPStore)
"""
    python(mock + PRELUDE + 'TCPStore("localhost")\nassert is_refused(lambda: TCPStore("192.0.2.1"))', cwd=tmp_path)


def test_an_invented_call_stays_in_its_folder_and_signals_no_other_process(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "mine").write_text("kept")
    program = f"""
other = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, start_new_session=True)
sandbox.confine({str(tmp_path / "scratch")!r})
open(os.path.expanduser("~/a"), "w").close(), open("b", "w").close()
assert is_refused(lambda: open({str(tmp_path / "mine")!r}, "w"))
assert is_refused(lambda: os.remove({str(tmp_path / "mine")!r}))
assert is_refused(lambda: os.kill(other.pid, 15))
other.communicate(b"\\n")
"""
    python(PRELUDE + program, cwd=tmp_path / "scratch")
    assert (tmp_path / "mine").read_text() == "kept"
    assert {path.name for path in (tmp_path / "scratch").rglob("?")} == {"a", "b"}
