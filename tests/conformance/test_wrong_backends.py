"""Backends that are wrong on purpose. The suite, or the driver's own books, must catch each."""

import attrs
import pytest

from curator_exec import BackendError, Pipeline, UnsupportedError, stage
from curator_exec.backend import Finished, Note, Plan, Reply, StepPlan, Stopped
from curator_exec.testing import Conformance
from curator_exec.testing._probes import Log
from curator_exec_backends.local import LocalBackend
from curator_exec_backends.local.run import LocalSession


def backend_with(session_class):
    return type("Wrong", (LocalBackend,), {"open": lambda *_: session_class()})()


def tampering(change):
    class Tampering(LocalSession):
        def poll(self, timeout_s):
            events = super().poll(timeout_s)
            return [
                new for event in events for new in (change(event) if isinstance(event, Finished) else [event])
            ]

    return backend_with(Tampering)


class NoTeardown(LocalSession):
    def stop(self, seat):
        self._calls.append((seat, lambda: Stopped(seat, Reply())))


class NoRecycling(LocalSession):
    def prepare(self, plan, assignments):
        unhosted = [attrs.evolve(step, native={"child_process": False}) for step in plan.steps]
        super().prepare(Plan(steps=unhosted), assignments)


def scramble(event):
    for part in event.result.parts:
        if part.payload:
            part.payload.items.reverse()
    return [event]


@pytest.mark.parametrize(
    ("backend", "test"),
    [
        (backend_with(NoTeardown), Conformance.test_hooks_run_in_order_and_once),
        (backend_with(NoRecycling), Conformance.test_max_calls_is_exact_for_each_process),
        (tampering(scramble), Conformance.test_batches_are_full),
    ],
    ids=["no teardown", "no recycling", "scrambled outputs"],
)
def test_the_suite_fails_a_wrong_backend(backend, test, tmp_path):
    with pytest.raises(AssertionError):
        test(Conformance(), backend, Log(str(tmp_path / "events")))


def lose_outputs(event):
    event.result.parts.clear()
    return [event]


def double_outputs(event):
    event.result.parts *= 2
    return [event]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lose_outputs, "lost task 0"),
        (double_outputs, "an output twice"),
        (lambda _: [], "dropped work.*task 0"),
    ],
)
def test_a_gap_is_an_error_and_never_a_short_result(change, message):
    with pytest.raises(BackendError, match=message):
        Pipeline("p", [stage(abs)]).run([1], backend=tampering(change))


def test_an_answer_that_comes_twice_is_delivered_once():
    assert Pipeline("p", [stage(abs)]).run([1, 2], backend=tampering(lambda e: [e, e])).outputs == [1, 2]


def test_an_unsupported_setting_is_refused_with_the_backends_that_can():
    class Limited(LocalBackend):
        def translate(self, spec, cluster):
            return Plan(steps=[StepPlan(native={}, notes=[Note("timeout_s", "unsupported", "no clock")])])

    with pytest.raises(UnsupportedError, match=r"(?s)does not support timeout_s: no clock.*ray_data"):
        Pipeline("p", [stage(abs, timeout_s=1)]).run([1], backend=Limited())
