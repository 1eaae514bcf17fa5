"""Fills in the environment variables that a value names."""

from __future__ import annotations

import os
import re

from curator_exec._model.errors import SpecError
from curator_exec._util import secrets

_REFERENCE = re.compile(r"\$\$\{|\$\{([A-Za-z_][A-Za-z0-9_]*)([^{}]*)\}")


def filled(text: str, place: str) -> str:
    """`text` with each `${NAME}` and `${NAME:-default}` replaced. `$${` stands for a plain `${`.

    An empty variable counts as unset, as "out/${MONTH}" would otherwise name the folder of all months.
    """

    def value_of(reference: re.Match[str]) -> str:
        whole, name, rest = reference[0], reference[1], reference[2]
        if name is None:
            return "${"
        as_text = f"To mean the text itself, write ${whole}"
        if rest and not rest.startswith(":-"):
            raise SpecError(f"{place}: {whole} is neither ${{NAME}} nor ${{NAME:-default}}. {as_text}")
        if value := os.environ.get(name):
            secrets.remember_variable(name, value)
            return value
        if rest:
            return rest.removeprefix(":-")
        raise SpecError(
            f"{place}: the environment variable {name} is {'empty' if name in os.environ else 'not set'}. Set it, or "
            f"give a default as in ${{{name}:-default}}. {as_text}"
        )

    return _REFERENCE.sub(value_of, text)
