"""Says what to install when a stage's library is missing."""

from __future__ import annotations

import importlib.util

from curator_exec import UnsupportedError


def require(user: object, extra: str, *modules: str) -> None:
    """Refuse unless `modules`, which `extra` provides, are installed. `user` is a stage, or a purpose in words."""
    for module in modules:
        if not all(importlib.util.find_spec(name) for name in (module.partition(".")[0], module)):
            raise UnsupportedError(
                f"{user if isinstance(user, str) else type(user).__name__} needs {module}: "
                f'install curator-exec with its {extra} extra, as in pip install ".[{extra}]"'
            )
