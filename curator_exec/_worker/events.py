"""Where a worker runs, and the events by which the driver follows its life."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs

from curator_exec._worker.crashes import Crash
from curator_exec._worker.journal import Journal
from curator_exec._worker.messages import ErrorInfo, LogLine
from curator_exec._worker.rate_limit import PermitRequest

Kind = Literal["starting", "ready", "failed", "worked", "logged", "waiting", "crashed", "ended", "died"]


@attrs.frozen(kw_only=True)
class WorkerEvent:
    """Something happened to a worker.

    | `kind` | Meaning |
    |---|---|
    | "starting" | It has its process and its resources. |
    | "ready", "failed" | Its stages are set up, or it has a `fault`. |
    | "worked" | It has spent `seconds` on `tasks`. |
    | "logged" | Its stages printed or logged `lines`. |
    | "waiting" | Its calls need `permits` under the rate limit. |
    | "crashed" | Its stages had a `crash`, and it will set them up again. |
    | "ended" | It has torn down, and its process may be ended. With `spent`, it stopped because of `max_calls`. |
    | "died" | Its process is gone. There is no `crash` if nothing is to blame, as when its node was lost. |

    Attributes:
        step: The step's index in the pipeline.
        credit: As in a `Result`.
        fatal: The `fault` ends the run, because a new worker would not help.
    """

    step: int
    worker_id: str
    node_id: str
    kind: Kind
    fault: ErrorInfo | None = None
    fatal: bool = False
    spent: bool = False
    crash: Crash | None = None
    permits: PermitRequest | None = None
    lines: Sequence[LogLine] = ()
    setup_s: Mapping[str, float] | None = None
    tasks: int = 0
    seconds: float = 0
    output_bytes: int = 0
    credit: int = 0
    peak_memory: int = 0


@attrs.frozen(kw_only=True)
class WorkerContext:
    """Where one worker runs.

    Attributes:
        step: The step's index in the pipeline.
        folder: A folder on the worker's node. It is private to the run, and the node's workers share it.
        devices: The ids of the worker's accelerators, by resource name.
    """

    step: int
    worker_id: str
    node_id: str
    folder: str = ""
    devices: Mapping[str, tuple[str, ...]] = attrs.field(factory=dict, hash=False)

    def event(self, kind: Kind, **facts: Any) -> WorkerEvent:
        """An event about this worker."""
        return WorkerEvent(step=self.step, worker_id=self.worker_id, node_id=self.node_id, kind=kind, **facts)

    def is_alive(self) -> bool:
        """Whether the worker's process still runs. Call this on the worker's node."""
        return Journal(self.folder, self.worker_id).is_held()

    def post_mortem(self, cause: str) -> WorkerEvent:
        """The event for a worker that has died, with what it was doing. Call this on the worker's node."""
        journal = Journal(self.folder, self.worker_id)
        return self.event("died", crash=journal.crash(cause), lines=journal.unread_lines())
