"""Reading a YAML or JSON file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from curator_exec._values.errors import SpecError


def read_yaml(path: str | os.PathLike[str]) -> Any:
    """The file's content. Anything that stops it from being read is a `SpecError` that names the place."""
    import yaml  # Workers import this package and never read YAML.

    try:
        return yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise SpecError(f"{path}: {' '.join(str(error).split())}") from None
