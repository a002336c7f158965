"""Keeps a check from reaching the network, and an invented call from harming files or processes.

It guards against accidents, such as an API that downloads. It is no defence against hostile code.
"""

from __future__ import annotations

import ipaddress
import os
import socket
import sys
import tempfile
from typing import Any

REFUSED = "drynpu refuses this in a check"
# Nothing can listen on port 0. It stops the programs that a check starts, such as curl and git.
_DEAD_PROXY = "http://127.0.0.1:0"
_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
_CHANGES = {"os.remove": 1, "os.rmdir": 1, "os.mkdir": 1, "os.rename": 2, "os.truncate": 1, "shutil.rmtree": 1}


def _is_loopback(host: Any) -> bool:
    name = os.fsdecode(host or "localhost").lower()
    try:
        address = ipaddress.ip_address(name.partition("%")[0])
    except ValueError:
        return name in ("localhost", "ip6-localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def _refuse(host: Any) -> None:
    raise ConnectionRefusedError(f"{REFUSED}: a connection to {host}")


def _check_host(host: Any) -> None:
    """This machine's own name is often loopback's."""
    if not _is_loopback(host) and not (host == socket.gethostname() and _is_loopback(socket.gethostbyname(host))):
        _refuse(host)


def _is_own(host: Any) -> bool:
    """torch looks up the machine's own name and address, to label its events."""
    if _is_loopback(host) or host == socket.gethostname():
        return True
    return str(host).replace(".", "").isdigit() and host == socket.gethostbyname(socket.gethostname())


def refuse_connections() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
            connection, address = arguments
            if address and connection.family in (socket.AF_INET, socket.AF_INET6):
                _check_host(address[0] if address[1] else "another machine")
        elif event in _LOOKUPS and not _is_own(arguments[0]):
            _refuse(arguments[0])

    sys.addaudithook(hook)


def _guard_stores() -> None:
    """A store connects from C++, and every process group starts with one."""
    store: Any = getattr(sys.modules.get("torch._C._distributed_c10d"), "TCPStore", None)
    if store:
        connect = store.__init__

        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            if isinstance(host := args[0] if args else kwargs.get("host_name"), str):
                _check_host(host)
            connect(self, *args, **kwargs)

        __init__.__doc__ = connect.__doc__
        store.__init__ = __init__


def enter(scratch: str) -> None:
    """Gives this process a folder of its own under the worker's, as its home too, and closes the network."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    site = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
    os.environ.update(
        {f"{scheme}_proxy": _DEAD_PROXY for scheme in ("http", "https", "ftp", "all")},
        no_proxy="localhost,127.0.0.1,::1",
        PYTHONPATH=os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")])),
        PYTORCH_PRINT_REPRO_ON_FAILURE="0",  # advice that would fill a test's message
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        # Code that was compiled under a planted fault must not reach the user's cache.
        TORCHINDUCTOR_CACHE_DIR=os.path.join(scratch, "inductor"),
    )
    refuse_connections()
    _guard_stores()
    move_to_new_folder(scratch)


def move_to_new_folder(parent: str) -> None:
    folder = tempfile.mkdtemp(dir=parent, prefix="drynpu-check-")
    for name in ("HOME", "TMPDIR", "TORCH_HOME", "XDG_CACHE_HOME", "HF_HOME"):
        os.environ[name] = folder
    tempfile.tempdir = folder
    os.mkdir(work := os.path.join(folder, "work"))
    os.chdir(work)


def confine(scratch: str) -> None:
    """For code that nobody wrote to be run, whose guessed number may be a process, and whose text a path."""
    kept = [os.environ.get(name) for name in ("DRYNPU_CACHE_DIR", "DRYNPU_FINDINGS_DIR")]
    allowed = tuple(os.path.realpath(folder) for folder in filter(None, [scratch, "/dev", *kept]))

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("os.kill", "os.killpg") and (arguments[0] <= 0 or os.getpgid(arguments[0]) != os.getpgid(0)):
            raise PermissionError(f"{REFUSED}: a signal to process {arguments[0]}")
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        for path in arguments[: 1 if writes else _CHANGES.get(event, 0)]:
            place = "" if isinstance(path, int) else os.path.realpath(os.fsdecode(path))
            is_there = event == "os.mkdir" and os.path.isdir(place)
            if place and not is_there and not place.startswith(allowed) and "__pycache__" not in place:
                raise PermissionError(f"{REFUSED}: a change to {place}")

    sys.addaudithook(hook)
