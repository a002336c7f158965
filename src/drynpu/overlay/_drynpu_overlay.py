"""The `torch.backends` entry point. It is not `torch_npu` itself, which imports torch: that would be a cycle."""

import contextlib
import gc
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

_OVERLAY = Path(__file__).resolve().parent


def import_own(name: str, parent: Path) -> None:
    """Import a package from its place, whatever the path holds."""
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, parent / name / "__init__.py")
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise


def import_drynpu() -> None:
    """A child process may be another environment's Python, which has torch and no drynpu."""
    import_own("drynpu", _OVERLAY.parents[1])


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Booting makes no garbage, and a full collection of torch's objects takes as long as all the rest of it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def autoload() -> None:
    import_drynpu()
    from drynpu.errors import DrynpuError

    try:
        import_own("torch_npu", _OVERLAY)
    except DrynpuError as error:
        # torch would wrap any other exception in two tracebacks.
        raise SystemExit(f"drynpu: error: {error}") from None
