"""The report as one HTML page, which runs no script and loads nothing."""

from __future__ import annotations

from importlib import resources

import jinja2

from curator_exec._reporting import funnel, table, timeline
from curator_exec._reporting.bottleneck import find_bottleneck
from curator_exec._reporting.formatting import counted, duration, largest, number, percent, printable
from curator_exec._reporting.histogram import Histogram
from curator_exec._reporting.records import RunRecord
from curator_exec._reporting.redaction import redacted

_MOST_FAILURES = 100
_COLOURS = ("#3b74c4", "#e08a1e", "#2a9d78", "#9561c9", "#1fa3bd", "#c9569b", "#8a9a24", "#8c6d54")


def render(result: RunRecord) -> str:
    """The page."""
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value, keep="\n\t") if type(value) is str else value,
    )
    for function in (duration, number, counted, largest, percent):
        environment.filters[function.__name__] = function
    environment.filters["of"] = lambda part, whole: f"{100 * part / whole if whole > 0 else 0:.2f}%"
    template = resources.files("curator_exec._reporting").joinpath("page.html").read_text(encoding="utf-8")
    bottleneck = None if result.status == "failed" else find_bottleneck(result)
    result = funnel.whole_job(redacted(result))
    levels = funnel.levels(result)
    steps = [status.spec for status in result._steps]
    groups = funnel.groups(result)
    colours = {s.name: _COLOURS[step.index % len(_COLOURS)] for step in steps for s in step.stages}
    return environment.from_string(template).render(
        run=result,
        bottleneck=bottleneck,
        slowest=[group.name for group in groups if bottleneck and bottleneck.stage in group.stages],
        stages=funnel.totals(result),
        composites=[group for group in groups if len(group.stages) > 1],
        steps=steps,
        colours={g.name: colours[g.stages[-1]] for g in groups if g.stages[-1] in colours} | colours,
        fused=table.shared(result),
        headings=table.HEADINGS,
        cells=table.cells,
        contents=table.contents,
        levels=levels,
        histogram=Histogram,
        most_rows=max((level.kept + level.lost for level in levels.values()), default=0),
        nodes=timeline.lay_out(result),
        ticks=timeline.ticks(result.seconds),
        failures=result.failures[:_MOST_FAILURES],
    )
