"""One of several runs that divide a pipeline's sources among them, as the tasks of a job array do."""

from __future__ import annotations

import os
import re
from typing import Any, NamedTuple

from curator_exec._model.errors import SpecError
from curator_exec._model.routes import Source
from curator_exec._util import checks

_SLURM = "SLURM_ARRAY_TASK_"


class Shard(NamedTuple):
    """Share `number` of `total`, counted from 0. The sources are dealt out in turn, like cards."""

    number: int
    total: int

    @property
    def label(self) -> str:
        """Its name in files and messages."""
        return f"shard-{self.number}-of-{self.total}"

    def number_for(self, source: Source) -> int:
        """The number of the share that holds `source`."""
        return (source if isinstance(source, int) else source[-1]) % self.total

    def takes(self, source: Source) -> bool:
        """Whether `source` is in this share."""
        return self.number_for(source) == self.number


def parse_shard(given: Any) -> Shard | None:
    """The run option `shard`: a pair of numbers, "I/N", "slurm" or None."""
    if given is None:
        return None
    if isinstance(given, str) and given == "slurm":
        return _from_slurm()
    written = re.fullmatch(r"(\d{1,9})/(\d{1,9})", given) if isinstance(given, str) else None
    match tuple(map(int, written.groups())) if written else given:
        case [number, total] if all(map(checks.whole(0).test, (number, total))) and number < total:
            return Shard(int(number), int(total))
    raise SpecError(
        f'shard={given!r}: use (i, n) or "i/n" for share i of n, with i from 0 to n - 1, or "slurm" in a job array'
    )


def _from_slurm() -> Shard:
    """An array may begin at any number, and have any step."""
    try:
        task, total = (int(os.environ[_SLURM + name]) for name in ("ID", "COUNT"))
        first, step = int(os.environ.get(f"{_SLURM}MIN", "0")), int(os.environ.get(f"{_SLURM}STEP", "1"))
        tasks = range(first, first + total * step, step)
        if int(os.environ.get(f"{_SLURM}MAX", tasks[-1])) == tasks[-1] and task in tasks:
            return Shard(tasks.index(task), total)
    except (LookupError, ValueError):
        raise SpecError(
            f"shard='slurm' needs {_SLURM}ID and {_SLURM}COUNT: submit the job with sbatch --array=0-7, "
            "or name the share, as in --shard 3/8"
        ) from None
    raise SpecError(
        "shard='slurm': the numbers of this array's tasks have gaps, so they do not tell the number of shards. "
        f"To repeat some shards, name the share, as in --shard ${_SLURM}ID/8"
    )
