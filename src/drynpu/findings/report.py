"""What a run or a scan found. The fields are those of the JSON report, which only ever gains more."""

from __future__ import annotations

from dataclasses import dataclass, field

REPORT_VERSION = 1


@dataclass
class Finding:
    rule: str
    severity: str
    message: str
    file: str | None
    line: int | None
    count: int
    cure: str
    tests: dict[str, int] = field(default_factory=dict)  # its count in each
    ranks: list[int] = field(default_factory=list)
    library_file: str | None = None  # where in an installed library the user's line led
    library_line: int | None = None
    path: str | None = None  # the file, as another checkout has it too
    fingerprint: str = ""  # of the line's text
    kept_going: bool = False
    expected: bool = False  # a refusal that the program caught, and passed
    accepted: bool = False  # by the baseline
    fails: bool = False  # it makes the exit status 1, whatever the program's


@dataclass
class Holder:
    """A line, and what it had allocated that was alive at the peak."""

    bytes: int
    file: str
    line: int
    library_file: str | None
    library_line: int | None


@dataclass
class CardUse:
    """By one process."""

    card: int
    pid: int
    capacity: int
    peak_allocated: int
    peak_reserved: int
    # Seconds since the run's first allocation, the most allocated then, what stayed allocated, and reserved.
    timeline: list[list[float]]
    parts: dict[str, int] = field(default_factory=dict)  # they add up to `peak_reserved`
    lines: list[Holder] = field(default_factory=list)
    parts_timeline: list[list[float]] = field(default_factory=list)  # seconds, then each of fit.PARTS
    needed_when_refused: int = 0  # reserved, plus the latest request that did not fit


@dataclass
class Fit:
    verdict: str  # "fits", "close", "does not fit" or "unknown"
    card: int
    pid: int
    capacity: int
    needed: int
    spare: int  # negative for what is lacking
    is_lower_bound: bool  # the job did not get far enough to show all that it needs
    was_refused: bool  # memory, even if the job caught that
    may_grow_by: int  # in a second step, if the job was stopped after its first
    not_counted: list[str]


@dataclass
class Stop:
    reason: str
    steps: int
    as_asked: bool  # by --steps, and not by the guard on checkpoints
    file: str | None
    line: int | None


@dataclass(frozen=True)
class BaselineEntry:
    rule: str
    path: str | None
    line: int | None


@dataclass
class Exercised:
    """Counts of calls."""

    fused_operators: dict[str, int] = field(default_factory=dict)
    collectives: dict[str, int] = field(default_factory=dict)
    other_operators: int = 0

    def __bool__(self) -> bool:
        """Whether anything was computed."""
        return bool(self.fused_operators or self.collectives.keys() - {"barrier"} or self.other_operators)


@dataclass
class Scanned:
    files: int
    skipped: dict[str, str]  # why, by file


@dataclass
class RecordingUsed:
    name: str  # of its file
    simulated: bool  # it was made under a dry run
    machine: dict[str, str | int]


@dataclass
class Report:
    command: list[str] = field(default_factory=list)
    exit_status: int = 0
    machine: str | None = None
    findings: list[Finding] = field(default_factory=list)
    memory: list[CardUse] = field(default_factory=list)
    kept_going: bool = False  # past a refusal
    incomplete: str | None = None  # why findings may be missing
    no_longer_found: list[BaselineEntry] = field(default_factory=list)
    exercised: Exercised = field(default_factory=Exercised)
    npu_required: bool = False
    scanned: Scanned | None = None
    shapes_only: bool = False  # no value was tested
    as_rank: tuple[int, int] | None = None
    stopped: Stop | None = None
    fit: Fit | None = None
    recording: RecordingUsed | None = None

    def new_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.accepted]

    def fullest_cards(self) -> list[CardUse]:
        """For each card, the process that used most of it."""
        by_card = {use.card: use for use in sorted(self.memory, key=lambda use: use.peak_reserved)}
        return [by_card[card] for card in sorted(by_card)]
