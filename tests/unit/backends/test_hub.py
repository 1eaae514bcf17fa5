"""The hub between the driver and an engine's workers, with stand-ins for the workers and no Ray."""

import asyncio

import pytest

from curator_exec import Pipeline, stage
from curator_exec._worker.crashes import CallRecord, Crash
from curator_exec.backend import Lost, WorkerContext
from curator_exec_backends._ray.hub import AllStopped, Hub, Registration

IDS, CRASH = [(0,)], Crash(cause="killed", calls=(CallRecord(0, (0,)),))


async def hub_with(*names, dead=(), takes_turns=False):
    async def examine(context):
        return context.event("died", crash=CRASH) if context.worker_id in dead else None

    hub = Hub({0: Pipeline("p", [stage(abs)]).compile().steps[0].settings}, examine)
    for name in names:
        await hub.join(Registration(context=context_of(name), takes_turns=takes_turns))
    await hub.events()
    return hub


def context_of(name):
    return WorkerContext(step=0, worker_id=name, node_id=name)


def on_a_loop(test):
    return lambda: asyncio.run(test())


@on_a_loop
async def test_a_retry_learns_of_a_death_that_nobody_has_reported():
    hub = await hub_with("a", "b", dead="a")
    assert await hub.begin("a", IDS, 0, ()) == ()
    assert await hub.begin("b", IDS, 0, ()) == (CRASH,)
    assert [(event.worker_id, event.kind) for event in await hub.events()] == [("a", "died")]
    with pytest.raises(KeyError):
        await hub.heartbeat("a", False)


@on_a_loop
async def test_a_retry_of_a_bundle_that_was_split_is_fed_again():
    hub = await hub_with("a", "b")
    await hub.begin("a", IDS, 7, ())
    await hub.split("a", 7, ())
    await hub.begin("b", IDS, 7, ())
    assert await hub.events() == [Lost(7)]


@on_a_loop
async def test_a_turn_passes_on_when_its_holder_is_lost_and_a_stop_ends_the_wait():
    hub = await hub_with("a", "b", "c", takes_turns=True)
    await hub.begin("a", [(0,)], 0, ())
    second, third = (asyncio.create_task(hub.begin(name, [(n,)], n, ())) for n, name in enumerate("bc", 1))
    assert not (await asyncio.wait([second, third], timeout=0.01))[0]
    await hub.give_up({"a"})
    assert (await second, third.done()) == ((), False)
    await hub.stop()
    assert await third is None


def test_a_stop_waits_for_the_living_and_finds_the_dead(monkeypatch):
    monkeypatch.setattr("curator_exec_backends._ray.hub._LATE_S", 0)
    monkeypatch.setattr("curator_exec_backends._ray.hub._HEARTBEAT_S", 0.01)

    async def stop():
        hub = await hub_with("a", "b", dead="b")
        await hub.stop()
        assert await hub.heartbeat("a", False)
        assert await hub.join(Registration(context=context_of("late"))) is None
        assert [event.kind for event in await hub.events()] == ["died"]
        await hub.report(context_of("a").event("ended"))
        assert isinstance((await hub.events())[-1], AllStopped)

    asyncio.run(stop())
