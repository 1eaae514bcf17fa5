"""`multiprocessing.Pool`'s interface on an elastic set of workers. The guide is docs/pool.md."""

import functools
from typing import Any

from curator_exec._model.errors import UnsupportedError
from curator_exec._pool.jobs import AsyncResult, IMapIterator
from curator_exec._pool.pool import Pool

__all__ = ["AsyncResult", "IMapIterator", "Pool", "register_joblib"]


def register_joblib(name: str = "curator_exec", **options: Any) -> None:
    """Make `joblib.parallel_config(backend=name)` run on a `Pool` that has these keyword `options`.

    `n_jobs` is the most workers. With -1, joblib submits 512 calls ahead, so raise its `pre_dispatch` to use more
    workers than that.
    """
    try:
        import joblib
    except ImportError as error:
        raise UnsupportedError("register_joblib needs joblib: pip install 'joblib>=1.5'") from error
    from curator_exec._pool.joblib_backend import JoblibBackend

    joblib.register_parallel_backend(name, functools.partial(JoblibBackend, **options))
