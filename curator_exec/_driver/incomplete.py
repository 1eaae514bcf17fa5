"""What a resumed run has in place of its outputs, when the checkpoint lacks some of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from curator_exec._model.errors import CuratorError


class IncompleteOutputs(Sequence[Any]):
    """Raises when it is used, so that a part of the outputs cannot pass for the whole."""

    def __init__(self, why: str) -> None:
        self._why = why

    def __repr__(self) -> str:
        return f"<no outputs: {self._why}>"

    def _refuse(self, *_: object) -> NoReturn:
        raise CuratorError(
            f"this run has finished, but its outputs are not whole: {self._why}. Use a new checkpoint_dir to get "
            "them all, or stream() to get only the new ones"
        )

    __len__ = __getitem__ = __eq__ = _refuse
