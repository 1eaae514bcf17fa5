"""A pool as a joblib backend."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from joblib import ParallelBackendBase

from curator_exec._pool.jobs import AsyncResult
from curator_exec._pool.pool import Pool

_ALL_JOBS = 256  # What n_jobs=-1 tells joblib, which submits twice as many calls ahead. It limits no workers.


class JoblibBackend(ParallelBackendBase):  # type: ignore[misc]
    """Keeps one pool from call to call, as an estimator may make hundreds. `options` are those of `Pool`."""

    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(
        self, nesting_level: int | None = None, inner_max_num_threads: int | None = None, **options: Any
    ) -> None:
        super().__init__(nesting_level=nesting_level, inner_max_num_threads=inner_max_num_threads)
        self._options = options
        self._processes: int | None = None
        self._pool: Pool | None = None

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs=0: use a number of workers, or -1 for as many as the cluster gives")
        return n_jobs if n_jobs and n_jobs > 0 else _ALL_JOBS

    def configure(self, n_jobs: int | None = 1, parallel: object = None, **_: Any) -> int:
        processes = n_jobs if n_jobs and n_jobs > 0 else None
        if processes not in (1, self._processes):  # joblib runs one job in the caller's process.
            self._processes, self._pool = processes, None  # A pool that is dropped finishes its work first.
        return self.effective_n_jobs(n_jobs)

    def submit(
        self, func: Callable[[], Any], callback: Callable[[Any], None] | None = None
    ) -> AsyncResult[Any]:
        if self._pool is None:
            self._pool = Pool(**{"processes": self._processes, **self._options})
        return self._pool.apply_async(operator.call, (func,), callback=callback, error_callback=callback)

    def retrieve_result_callback(self, out: Any) -> Any:
        if isinstance(out, BaseException):  # A batch's result is a list.
            raise out
        return out

    def abort_everything(self, ensure_ready: bool = True) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.terminate()
