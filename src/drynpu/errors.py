"""How drynpu speaks for itself, as opposed to for the card."""

import sys

BAD_INPUT = 2  # the exit status


class DrynpuError(RuntimeError):
    """Bad input or an unfit machine. The message names the cause and the cure."""


def say(message: str) -> None:
    """Tell the user something on stderr; stdout belongs to their program."""
    if sys.stderr is not None:
        print(f"drynpu: {message}", file=sys.stderr, flush=True)
