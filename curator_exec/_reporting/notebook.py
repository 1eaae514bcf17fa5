"""A run's result in a notebook."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from typing import Any

from curator_exec._model.errors import CuratorError
from curator_exec._reporting.page import render
from curator_exec._reporting.records import RunRecord


def framed_page(result: RunRecord) -> str:
    """The HTML report in a frame, which keeps its styles and the notebook's apart."""
    height = 260 + 50 * len(result.stages) + 170 * any(s.distributions for s in result.stages.values())
    style = f"width: 100%; height: {min(height, 800)}px; border: 0; resize: vertical"
    return (
        f'<iframe sandbox title="Run report" style="{style}" srcdoc="{html.escape(render(result))}"></iframe>'
    )


def as_frame(outputs: Sequence[Any]) -> Any:
    """A `pandas.DataFrame` of the rows in a run's outputs."""
    import pandas as pd

    kinds = set(map(type, outputs))
    if len(kinds) == 1 and hasattr(outputs[0], "concat") and hasattr(outputs[0], "to_pandas"):
        return outputs[0].concat(outputs).to_pandas()
    if all(isinstance(output, Mapping) for output in outputs):
        return pd.DataFrame(list(outputs))
    if all(isinstance(output, pd.DataFrame) for output in outputs):
        return pd.concat(outputs, ignore_index=True)
    if any(isinstance(output, str) and hasattr(output, "num_rows") for output in outputs):
        raise CuratorError(
            "the last stage is a writer, so the outputs are the paths of its files. For the rows, leave the "
            "writer out, call to_pandas() on a preview, or read the folder back"
        )
    return pd.DataFrame({"output": list(outputs)})
