"""The conformance suite: what every backend must do. It needs pytest.

Subclass `Conformance` in a test module and give it a `backend` fixture. A backend that runs on a cluster also
subclasses `ClusterConformance`, which needs a `cluster` fixture too. See docs/writing-a-backend.md.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from curator_exec.testing._suites import ClusterConformance, Conformance

__all__ = ["ClusterConformance", "Conformance"]
_PARTS = (
    "_semantics",
    "_failures",
    "_resuming",
    "_branching",
    "_concurrency",
    "_workers",
    "_deaths",
    "_placing",
)


def __getattr__(name: str) -> Any:
    # Loaded on use, as workers import the suite's probes and have no need of pytest.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module("pytest").register_assert_rewrite(*(f"{__name__}.{part}" for part in _PARTS))
    globals().update({n: getattr(importlib.import_module(f"{__name__}._suites"), n) for n in __all__})
    return globals()[name]
