"""A single file that a stage writes beside the run's output, such as a list of duplicates."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from curator_exec import PathUse, storage
from curator_exec_stages._base.storage import Options, PathLike, digest


class SideFile:
    """It is written on the driver, for its owner alone, and takes its place only when the run succeeds.

    The stage passes on `declared_paths`.

    Args:
        argument: The stage's argument that names the file, for messages.
        recognize: Says, from its first bytes, whether an existing file is an earlier one of this kind. No other
            file is replaced.
    """

    def __init__(
        self,
        path: PathLike,
        options: Options = None,
        *,
        argument: str,
        recognize: Callable[[bytes], bool],
    ) -> None:
        self.location = storage.locate(path, options, private=True, owner=argument)
        self._argument, self._recognize = argument, recognize

    def declared_paths(self) -> Iterable[PathUse]:
        """The file, with a guard that publishes it."""
        yield PathUse(
            self.location.path,
            "file",
            argument=self._argument,
            storage_options=self.location.options,
            recognize=self._recognize,
            guard=self._guarded,
        )

    def create(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        """In `after_run`: the file, open for writing."""
        return self._staged().publish()

    def _staged(self) -> storage.Location:
        target = self.location.followed()
        return target.parent / f".curator-exec-{digest(target.name)}.staged"

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        staged = self._staged()
        staged.remove()  # A killed run's.
        try:
            yield
            if staged.info():
                staged.move_to(self.location.followed())
        finally:
            with contextlib.suppress(OSError):
                staged.remove()
