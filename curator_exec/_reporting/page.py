"""The report as one HTML page, which runs no script and loads nothing."""

from __future__ import annotations

from importlib import resources

import jinja2

from curator_exec._reporting import funnel, table, timeline, wording
from curator_exec._reporting.result import RunResult

_MOST_FAILURES = 100
_COLOURS = ("#3b74c4", "#e08a1e", "#2a9d78", "#9561c9", "#1fa3bd", "#c9569b", "#8a9a24", "#8c6d54")


def render(result: RunResult) -> str:
    """The page."""
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: wording.inert(value, keep="\n\t") if type(value) is str else value,
    )
    for function in (wording.duration, wording.number, wording.some, wording.largest):
        environment.filters[function.__name__] = function
    environment.filters["of"] = lambda part, whole: f"{100 * part / whole if whole > 0 else 0:.2f}%"
    template = resources.files("curator_exec._reporting").joinpath("page.html").read_text(encoding="utf-8")
    levels = funnel.levels(result.stages)
    steps = [status.spec for status in result._steps]
    return environment.from_string(template).render(
        run=result,
        bottleneck=None if result.status == "failed" else result.bottleneck,
        steps=steps,
        colours={s.name: _COLOURS[step.index % len(_COLOURS)] for step in steps for s in step.stages},
        fused=table.fused(result),
        headings=table.HEADINGS,
        cells=table.cells,
        levels=levels,
        most_rows=max((level.kept + level.lost for level in levels.values()), default=0),
        nodes=timeline.lay_out(result),
        ticks=timeline.ticks(result.seconds),
        failures=result.failures[:_MOST_FAILURES],
    )
