"""`drynpu record`: keep a card's answers, or compare them with ours."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import click

from drynpu.errors import DrynpuError, say
from drynpu.files import write_file
from drynpu.findings.text import counted, printable
from drynpu.recording import catalogue, file, layer, outcomes, processes
from drynpu.recording.differences import Difference
from drynpu.recording.file import Recording
from drynpu.recording.session import DEFAULT_TIMEOUT, Session
from drynpu.settings import Settings
from drynpu.torch_install import find_torch
from drynpu.version import __version__

_INTERRUPTED = 130


@click.command()
@click.option("-o", "--output", metavar="FILE", help="Write the recording here.")
@click.option("--only", metavar="NAME...", multiple=True, help="Only these operators, as in: --only expm1 max.dim")
@click.option(
    "--timeout", metavar="SECONDS", type=click.IntRange(1, 86400), help=f"For one call; by default {DEFAULT_TIMEOUT}."
)
@click.option("--compare", metavar="FILE", help="List where a recording and drynpu disagree; then exit with 1.")
@click.argument("names", nargs=-1, metavar="")
def record(
    output: str | None, only: tuple[str, ...], timeout: int | None, compare: str | None, names: tuple[str, ...]
) -> None:
    """Call every operator in every dtype on the npu that is present, and keep its answers.

    `drynpu run --recording FILE` then follows them. After an interruption, the same command goes on where it stopped.
    """
    if names and not only:
        raise DrynpuError(f"unexpected argument {names[0]!r}. Give -o FILE, and operators after --only.")
    if bool(output) == bool(compare):
        raise DrynpuError("give either -o FILE, to record, or --compare FILE.")
    if compare and timeout:
        raise DrynpuError("--timeout is for recording, and not for --compare.")
    operators = catalogue.select([*only, *names])
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the worker ends with us
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        if compare:
            sys.exit(_compare(Path(os.path.expanduser(compare)), operators))
        _record(Path(os.path.expanduser(output or "")), operators, timeout or DEFAULT_TIMEOUT)
    except KeyboardInterrupt:
        say("stopped." if compare else "stopped. The same command goes on from here.")
        sys.exit(_INTERRUPTED)


def _record(output: Path, operators: list[str], timeout: int) -> None:
    from drynpu.progress import progress_bar  # rich would slow the start of every command

    find_torch()
    _refuse_losing(output, set(operators), processes.is_under_a_dry_run())
    journal = output.with_name(f"{output.name}.journal")
    if os.path.exists(journal):
        say(f"going on from {journal}")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with progress_bar("recording") as bar:
            session = Session(journal, operators, timeout, progress=bar)
            recording = session.run()
    except OSError as error:
        raise DrynpuError(f"cannot write {error.filename or journal}: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            if not journal.stat().st_size:
                journal.unlink()
    write_file(output, recording.text())
    if not session.has_other_work:
        journal.unlink(missing_ok=True)
    counts = Counter(outcome["outcome"] for outcome in recording.outcomes.values())
    tally = ", ".join(f"{counts[kind]:,} {kind}" for kind in outcomes.KINDS if counts[kind]) or "none could be made"
    say(f"wrote {output}: {counted(len(recording.operators()), 'overload')} on {_origin(recording)}; calls: {tally}")


def _refuse_losing(output: Path, operators: set[str], is_simulated: bool) -> None:
    """Time on a card is dear."""
    if os.path.exists(output) and not os.path.isfile(output):
        raise DrynpuError(f"cannot write {output}: it is {'a folder' if os.path.isdir(output) else 'no plain file'}.")
    if not (os.path.isfile(output) and os.path.getsize(output)):
        return
    try:
        old = file.read(output)
    except DrynpuError:
        raise DrynpuError(
            f"{output} exists, and is no recording that this drynpu reads. Choose another name."
        ) from None
    if not old.simulated and (is_simulated or not operators.issuperset(old.operators())):
        raise DrynpuError(f"{output} holds a card's answers, which this recording would lose. Choose another name.")


def _origin(recording: Recording) -> str:
    chip = recording.machine["chip"] or "an unknown chip"
    return f"a simulated {chip}, not a card" if recording.simulated else chip


def _settings_like(recording: Recording) -> Settings:
    """The recorded chip and release, where drynpu has them."""
    given: dict[str, str] = {}
    for name in ("chip", "torch_npu"):
        with contextlib.suppress(DrynpuError):
            Settings.read(**{name: (value := recording.machine[name].partition("+")[0])})
            given[name] = value
    return Settings.read(**given)


def _compare(path: Path, operators: list[str]) -> int:
    from drynpu.progress import progress_bar

    data, chosen = file.read_bytes(path), set(operators)
    recording = file.parse(data, path)
    is_whole = chosen.issuperset(recording.operators())
    recording.outcomes = {trial: outcome for trial, outcome in recording.outcomes.items() if trial.operator in chosen}
    if not recording.outcomes:
        raise DrynpuError(f"{path} holds no call to compare: none that this drynpu makes, or that --only names.")
    settings = _settings_like(recording)
    with progress_bar("comparing") as bar:
        found = layer.compare(recording, settings, bar)
    if is_whole:
        layer.keep(data, recording, settings, found)
    click.echo("\n".join(map(printable, _markdown(recording, settings, found))))
    return int(bool(found))


def _markdown(recording: Recording, settings: Settings, found: list[Difference]) -> Iterator[str]:
    facts = ", ".join(f"{name} {value}" for name, value in recording.machine.items() if name != "chip" and value != "")
    yield f"- Recording: {_origin(recording)}; {facts}"
    simulated = f"{settings.chip.name} with torch_npu {settings.release.version}"
    yield f"- Profile: drynpu {__version__} as {simulated}, on torch {find_torch().version}"
    unknown = f"; {counted(recording.unknown_calls, 'call')} unknown to this drynpu" if recording.unknown_calls else ""
    yield f"- Compared: {counted(len(recording.operators()), 'overload')}{unknown}"
    yield ""
    grouped = defaultdict(list)
    for each in found:
        grouped[each.operator, each.card, each.ours, f"no: {each.why_not}" if each.why_not else "yes"].append(
            each.dtype
        )
    if grouped:
        yield from ("| Operator | Dtypes | The recording | drynpu | Replayed |", "|---|---|---|---|---|")
        for (operator, *rest), dtypes in grouped.items():
            yield f"| `{operator}` | {' | '.join([' '.join(dtypes), *rest])} |"
        yield ""
    yield f"{counted(len(grouped), 'difference')}." if grouped else "No difference."
