"""The least that an engine may be. It has no scheduler, and it repeats, reorders and splices bundles at random."""

import copy
import os
import pickle
import queue
import random
import tempfile
import threading

from curator_exec import backend as api


class ShufflingBackend(api.Backend):
    name = "shuffling"
    single_process = True

    def __init__(self, seed=0, repeats=0.2, splices=0.2, window=8):
        self.seed, self.repeats, self.splices, self.window = seed, repeats, splices, window

    def translate(self, spec, cluster):
        steps = [
            api.StepPlan(max_calls=s.max_calls, child_process=bool(s.max_calls or s.timeout_s or s.env))
            for s in (step.settings for step in spec.steps)
        ]
        return api.Plan(steps=steps, scheduler=self.name)

    def open(self, spec, address, verbose):
        return ShufflingEngine(self)


class ShufflingEngine(api.Engine):
    def __init__(self, backend):
        self.backend, self.folder = backend, tempfile.TemporaryDirectory()

    def cluster(self):
        return api.Cluster.this_machine()

    def start_phase(self, phase):
        return ShufflingRun(self, phase)

    def close(self):
        self.folder.cleanup()


class ShufflingRun(api.PhaseRun):
    def __init__(self, engine, phase):
        self.backend, self.folder, self.phase = engine.backend, engine.folder.name, phase
        self.random, self.window = random.Random(self.backend.seed), self.backend.window
        self.coordinators = [api.StepCoordinator(step.settings) for step in phase.steps]
        self.runners, self.events = {}, queue.SimpleQueue()
        self.flying = []  # Each is the position that a bundle has reached, and its pickle.

    def submit(self, bundle):
        self.send(0, bundle)

    def send(self, position, bundle):
        # A call is repeated only to splice: the suite counts calls. Delivery is repeated behind the last step.
        twice = position == len(self.phase.steps) and self.random.random() < self.backend.repeats
        self.flying.extend([(position, pickle.dumps(bundle, 5))] * (1 + twice))

    def poll(self, timeout_s):
        while self.flying:
            position, data = self.flying.pop(self.random.randrange(len(self.flying)))
            bundle = pickle.loads(data)
            if position == len(self.phase.steps):
                self.events.put(bundle)
            elif not self.phase.runners[position].takes(bundle):
                self.send(position + 1, bundle)
            else:
                arguments = self.runner(position), data, self.random.random() < self.backend.splices
                threading.Thread(target=self.work, args=arguments, daemon=True).start()
        return self.news(min(timeout_s, 0.001))

    def runner(self, position):
        def emit(event):
            if event.permits:
                runner.submit(self.coordinators[position].grant(event.permits))
            else:
                self.events.put(event)

        if position not in self.runners:
            runner = self.runners[position] = copy.copy(self.phase.runners[position])
            step, worker_id = self.phase.steps[position].index, os.urandom(4).hex()
            runner.start(
                api.WorkerContext(step=step, worker_id=worker_id, node_id="here", folder=self.folder), emit
            )
        return self.runners[position]

    def work(self, runner, data, splices):
        pieces = list(runner.stream(bundle := pickle.loads(data)))
        if pieces[1:] and splices:
            pieces[1:] = list(runner.stream(pickle.loads(data)))[1:]  # As Ray Data does after a death.
            if not pieces[1:]:  # No piece shows the second attempt.
                self.events.put(api.Lost(bundle.origin))
        for piece in pieces:
            self.send(runner.position + 1, piece)

    def news(self, timeout_s):
        try:
            return [
                self.events.get(timeout=timeout_s),
                *(self.events.get() for _ in range(self.events.qsize())),
            ]
        except queue.Empty:
            return []

    def close(self, grace_s):
        for runner in self.runners.values():
            runner.stop()
        for runner in self.runners.values():
            runner.join(grace_s)
        return self.news(0)
