"""The options of a dry run, for click."""

from __future__ import annotations

import click

from drynpu.options import Option


def as_click(option: Option) -> click.Option:
    text = f"{option.help} [env: {option.variable}]"
    if not option.metavar:
        return click.Option([option.flag()], is_flag=True, help=text)
    return click.Option([option.flag()], metavar=option.metavar, multiple=option.repeats, help=text)
