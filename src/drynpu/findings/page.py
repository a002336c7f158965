"""A report as one self-contained page."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jinja2

from drynpu.findings import fit, text
from drynpu.findings.report import CardUse, Report

WIDTH, HEIGHT = 760, 180


def render(report: Report) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    template = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template("report.html")
    times = (point[0] for use in report.memory for point in use.timeline + use.parts_timeline)
    seconds = max(times, default=0) * 1.02 or 0.01
    plots = [_plot(use, report, seconds) for use in report.fullest_cards()]
    return template.render(report=report, text=text, plots=plots, seconds=seconds, width=WIDTH, height=HEIGHT)


def _plot(fullest: CardUse, report: Report, seconds: float) -> dict[str, Any]:
    # The capacity is drawn only where it would not flatten the curves.
    near = fullest.peak_reserved > fullest.capacity / 4
    top = 1.05 * max(fullest.peak_reserved, fullest.capacity if near else 1)

    def y(size: float) -> float:
        return round(HEIGHT * (1 - size / top), 1)

    def path(use: CardUse, high: int, then: int) -> str:
        steps = [f"H{WIDTH * point[0] / seconds:.1f}V{y(point[high])}V{y(point[then])}" for point in use.timeline]
        return f"M{WIDTH * use.timeline[0][0] / seconds:.1f} {HEIGHT}{''.join(steps)}h4"

    def band(top: int) -> str:
        """All the parts up to one. They are drawn from the highest, so each covers the foot of the last."""
        points = [(WIDTH * point[0] / seconds, sum(point[1 : top + 2])) for point in fullest.parts_timeline]
        steps = [f"H{x:.1f}V{y(size)}" for x, size in points]
        return f"M0 {HEIGHT}{''.join(steps)}V{HEIGHT}Z"

    uses = [use for use in report.memory if use.card == fullest.card]
    return {
        "use": fullest,
        "top": top,
        "bands": {name: band(number) for number, name in reversed(list(enumerate(fit.PARTS)))},
        "capacity": y(fullest.capacity) if near else None,
        "curves": [{"pid": use.pid, "allocated": path(use, 1, 2), "reserved": path(use, 3, 3)} for use in uses],
    }
