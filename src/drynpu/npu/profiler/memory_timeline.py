"""Memory over time by kind of tensor, from torch's own analysis."""

from __future__ import annotations

import gzip
import json
import tempfile
from pathlib import Path
from typing import Any

import jinja2
import torch
from torch.profiler._memory_profiler import _CATEGORY_TO_COLORS, MemoryProfile, MemoryProfileTimeline

from drynpu.files import write_file, write_whole
from drynpu.npu.profiler.messages import HOST_TIME

# torch's own page needs matplotlib, and takes its peak from CUDA.
_PAGE = """<!doctype html>
<meta charset="utf-8"><title>Memory of {{ device }}</title>
<h1>Memory of {{ device }}</h1>
<p>Peak {{ "%.3f" % (peak / 2**20) }} MiB, over {{ "%.1f" % (length / 1000) }} ms of {{ note }}.</p>
<svg viewBox="0 0 1000 400" style="border: 1px solid" role="img" aria-label="Memory by kind of tensor">
{% for name, color, points in layers %}<polygon fill="{{ color }}" points="0,400 {{ points }} 1000,400"/>
{% endfor %}</svg>
<p>{% for name, color, _ in layers %}<span style="color: {{ color }}">&#9632;</span> {{ name }} {% endfor %}</p>
"""


def write_memory_timeline(torch_results: Any, path: Path, device: str) -> None:
    """The name's ending picks the form: .html, raw.json.gz, .gz, or else JSON."""
    timeline = MemoryProfileTimeline(MemoryProfile(torch_results))
    card = torch.device(device)
    device = "npu:0" if card == torch.device("npu") else str(card)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".drynpu-") as folder:
        scratch = Path(folder, "new")
        is_raw = path.name.endswith("raw.json.gz")
        (timeline.export_memory_timeline_raw if is_raw else timeline.export_memory_timeline)(scratch, device)
        text = scratch.read_text(encoding="utf-8")
    if path.suffix == ".gz":
        write_whole(path, gzip.compress(text.encode()))
    else:
        write_file(path, _page(device, *json.loads(text)) if path.suffix == ".html" else text)


def _page(device: str, times: list[int], sizes: list[list[int]]) -> str:
    """A row of `sizes` is a zero, then the bytes in each category."""
    peak, length = max(map(sum, sizes), default=0), times[-1] - times[0] if times else 0
    edges = [1000 * (time - times[0]) / (length or 1) for time in times] + [1000]
    layers = []
    for count, (category, color) in enumerate(_CATEGORY_TO_COLORS.items(), 2):
        tops = [400 - 400 * sum(row[:count]) / (peak or 1) for row in sizes]
        points = " ".join(f"{edges[i]:.1f},{top:.1f} {edges[i + 1]:.1f},{top:.1f}" for i, top in enumerate(tops))
        layers.append((category.name.lower() if category else "unknown", color, points))
    page: jinja2.Template = jinja2.Template(_PAGE, autoescape=True)
    return page.render(device=device, peak=peak, length=length, note=HOST_TIME, layers=layers[::-1])
