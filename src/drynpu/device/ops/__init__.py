"""The vendor's own operators."""


def register() -> None:
    """Called at boot."""
