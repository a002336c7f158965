"""The `hccl` backend."""


def register() -> None:
    """Called at boot."""
