"""A run that its owner can steer between the driver's turns."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, cast

from curator_exec._planning.backend import Event, Session
from curator_exec._running.driver import Run
from curator_exec._running.intake import Intake
from curator_exec._running.journey import Journey
from curator_exec._running.options import RunOptions
from curator_exec._running.pace import Pace
from curator_exec._running.phase import Outputs, Phase
from curator_exec._spec.spec import PhaseSpec, PipelineSpec


class _Watched:
    """A session that calls `watch` before each poll."""

    def __init__(self, session: Session, watch: Callable[[], None]) -> None:
        self._session, self._watch = session, watch

    def poll(self, timeout_s: float) -> Sequence[Event]:
        self._watch()
        return self._session.poll(timeout_s)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)


class SteeredRun(Run):
    """A run of one step. If `watch` raises, the workers are killed without waiting for their calls."""

    def __init__(
        self, spec: PipelineSpec, inputs: Iterator[Any], options: RunOptions, watch: Callable[[], None]
    ) -> None:
        super().__init__(spec, inputs, options)
        self._watch = watch

    def forget_pace(self) -> None:
        """Measure tasks afresh. Slow ones after quick ones would otherwise all be packed for one worker."""
        self._leg.pace = Pace(1, self._latency_s)

    def _outputs(
        self, phase: PhaseSpec, session: Session, intake: Intake, journey: Journey
    ) -> Generator[Outputs, None, None]:
        watched, single = cast(Session, _Watched(session, self._watch)), self._backend.single_process
        running = Phase(phase, watched, intake, journey, self._scribe, self._options, single_process=single)
        self._leg, self._latency_s = running._flow.legs[0], session.latency_s
        yield from running.run()
