"""Backends that are wrong on purpose. The suite, or the driver's own accounts, must catch each."""

import attrs
import pytest

from curator_exec import BackendError, Pipeline, UnsupportedError, stage
from curator_exec.backend import Note, Plan, Result, StepPlan
from curator_exec.testing import Conformance
from curator_exec.testing._probes import Log
from curator_exec_backends.local import LocalBackend
from curator_exec_backends.local.engine import LocalEngine


def backend_with(engine_class):
    return type("Wrong", (LocalBackend,), {"open": lambda *_: engine_class()})()


def tampering(change):
    class Tampering(LocalEngine):
        def poll(self, timeout_s):
            messages = super().poll(timeout_s)
            return [
                new for each in messages for new in (change(each) if isinstance(each, Result) else [each])
            ]

    return backend_with(Tampering)


class NoTeardown(LocalEngine):
    def stop(self, slot):
        self._messages.put(slot.context().event("ended"))


class NoRecycling(LocalEngine):
    def start(self, slot):
        slot.runner.child_process = False
        super().start(slot)


class IgnoresThePlan(LocalBackend):
    def open(self, spec, address, verbose):
        class FromTheSpec(LocalEngine):
            def start_phase(engine, phase):
                plans = LocalBackend().translate(spec, engine.cluster()).steps
                return super().start_phase(
                    attrs.evolve(phase, runners=[phase.runners[0].following(plans[0])])
                )

        return FromTheSpec()


def scramble(result):
    for bundle in result.outputs:
        bundle.payload.items.reverse()
    return [result]


@pytest.mark.parametrize(
    ("backend", "test"),
    [
        (backend_with(NoTeardown), Conformance.test_hooks_run_in_order_and_once),
        (backend_with(NoRecycling), Conformance.test_max_calls_is_exact_for_each_process),
        (IgnoresThePlan(), Conformance.test_the_run_follows_the_plan_and_not_the_stage),
        (tampering(scramble), Conformance.test_batches_are_full),
    ],
    ids=["no teardown", "no recycling", "ignores the plan", "scrambled outputs"],
)
def test_the_suite_fails_a_wrong_backend(backend, test, tmp_path):
    with pytest.raises(AssertionError):
        test(Conformance(), backend, Log(str(tmp_path / "events")))


@pytest.mark.parametrize(("copies", "message"), [(0, "lost task 0"), (2, "an output twice")])
def test_a_gap_is_an_error_and_never_a_short_result(copies, message):
    backend = tampering(lambda result: [attrs.evolve(result, outputs=result.outputs * copies)])
    with pytest.raises(BackendError, match=message):
        Pipeline("p", [stage(abs)]).run([1], backend=backend)


def test_an_answer_that_comes_twice_is_delivered_once():
    assert Pipeline("p", [stage(abs)]).run([1, 2], backend=tampering(lambda e: [e, e])).outputs == [1, 2]


def test_an_unsupported_setting_is_refused_with_the_backends_that_can():
    class Limited(LocalBackend):
        def translate(self, spec, cluster):
            return Plan(steps=[StepPlan(notes=[Note("timeout_s", "unsupported", "no clock")])])

    with pytest.raises(UnsupportedError, match=r"(?s)does not support timeout_s: no clock.*ray_data"):
        Pipeline("p", [stage(abs, timeout_s=1)]).run([1], backend=Limited())
