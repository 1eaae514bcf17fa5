"""Ready-made stages. Each group is imported when one of its names is first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from curator_exec_stages._audio import *  # noqa: F403
    from curator_exec_stages._dedup import *  # noqa: F403
    from curator_exec_stages._documents import *  # noqa: F403
    from curator_exec_stages._download import *  # noqa: F403
    from curator_exec_stages._filters import *  # noqa: F403
    from curator_exec_stages._formats import *  # noqa: F403
    from curator_exec_stages._images import *  # noqa: F403
    from curator_exec_stages._inference import *  # noqa: F403

_GROUPS = ("_documents", "_formats", "_filters", "_dedup", "_download", "_images", "_audio", "_inference")


def __dir__() -> list[str]:
    return sorted(
        name for group in _GROUPS for name in importlib.import_module(f".{group}", __name__).__all__
    )


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    for group in () if name.startswith("_") else _GROUPS:
        module = importlib.import_module(f".{group}", __name__)
        if name in module.__all__:
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
