"""Which task a death or a timeout is charged to."""

import pytest

from curator_exec import Pipeline, stage
from curator_exec._worker.crashes import MOST_DEATHS, NO_ROW, CallRecord, Crash, retry_states, suspects
from curator_exec.backend import StepCoordinator, WorkerContext

IDS = [(n,) for n in range(6)]
SETTINGS = Pipeline("p", [stage(abs, retries=1)]).compile().steps[0].settings
WORKER = WorkerContext(step=0, worker_id="w", node_id="n")


def crash_in(*ids, tasks=1, attempt=0, timed_out=False):
    calls = tuple(CallRecord(0, task_id, tasks, attempt=attempt) for task_id in ids)
    return Crash(cause="killed", calls=calls, timed_out=timed_out)


def state_after(*crashes):
    return retry_states(crashes, [SETTINGS])[0, (0,), NO_ROW]


@pytest.mark.parametrize(
    ("crash", "charged", "involved"),
    [
        (crash_in((2,)), {2}, {2}),
        (crash_in((2, 7, 1)), {2}, {2}),
        (crash_in((2,), tasks=3), set(), {2, 3, 4}),
        (crash_in((9,)), set(), set()),
    ],
    ids=["a call", "a descendant", "a batch", "another bundle"],
)
def test_the_suspects(crash, charged, involved):
    assert suspects([crash], IDS) == (charged, involved)


def test_deaths_spend_no_retries_and_are_bounded():
    states = [state_after(*(crash_in((0,)) for _ in range(deaths))) for deaths in range(1, MOST_DEATHS + 1)]
    assert [(bool(s.verdict), s.attempts_spent) for s in states] == [(False, 0)] * 3 + [(True, 0)]


@pytest.mark.parametrize(("attempt", "fails"), [(0, False), (1, True)])
def test_a_timeout_spends_an_attempt(attempt, fails):
    state = state_after(crash_in((0,), attempt=attempt, timed_out=True))
    assert (state.attempts_spent, state.deaths, bool(state.verdict)) == (attempt + 1, 0, fails)


def test_a_call_among_others_gets_no_verdict_and_runs_with_fewer():
    state = state_after(*(crash_in(*((n,) for n in range(8))) for _ in range(10)))
    assert (state.verdict, state.most_in_flight) == (None, 2)


def test_a_crash_counts_once_and_only_for_its_tasks():
    coordinator, crash = StepCoordinator(SETTINGS), crash_in((2, 0))
    for _ in range(2):
        coordinator.record(WORKER.event("died", crash=crash), IDS)
    assert (coordinator.crashes_on(IDS), coordinator.crashes_on(IDS[3:])) == ((crash,), ())


def test_deaths_between_calls_end_the_run_if_they_go_on():
    coordinator = StepCoordinator(SETTINGS)
    events = [coordinator.record(WORKER.event("died", crash=crash_in()), IDS) for _ in range(2 * MOST_DEATHS)]
    assert [event.fatal for event in events] == [False] * 7 + [True]
    assert "keep dying between calls, on tasks 0, 1" in events[-1].fault.error


def test_a_lost_node_is_charged_to_no_task():
    coordinator = StepCoordinator(SETTINGS)
    assert not any(coordinator.record(WORKER.event("died"), IDS).fatal for _ in range(20))
    assert coordinator.crashes_on(IDS) == ()
