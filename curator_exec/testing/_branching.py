"""Conformance tests of branches."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from curator_exec import Barrier, Branch, Pipeline, ProcessingStage, stage, task_ids
from curator_exec.testing._probes import Log, Probe


class Branching:
    def test_each_branch_gets_its_own_copy_of_every_task(self, backend: Any) -> None:
        class Marks(ProcessingStage[list[Any], list[Any]]):
            batch_size = 3

            def process_batch(self, tasks: list[list[Any]]) -> list[list[Any] | None]:
                for task, task_id in zip(tasks, task_ids(), strict=True):
                    task.append(task_id)
                return list(tasks)

        def twice(task: list[Any]) -> Iterator[list[Any]]:
            yield from ([*task, n] for n in range(2))

        odd = stage(name="odd", on_error="skip")(lambda task: task * (1 // (task[0] % 2)))
        branch = Branch({"a": [Marks()], "b": [odd, Branch({"x": [stage(twice)], "y": []})], "c": []})
        result = Pipeline("p", [branch]).run(([n] for n in range(40)), backend=backend)
        assert result.outputs == [
            output for n in range(40) for output in ([n, (n,)], *[[n, 0], [n, 1], [n]] * (n % 2), [n])
        ]
        assert [(f.stage, f.task_id) for f in result.failures] == [
            ("b.odd", f"{n}.1") for n in range(0, 40, 2)
        ]
        assert [result.stages[name].tasks_in for name in ("a.Marks", "b.odd", "b.x.twice")] == [40, 40, 20]

    def test_a_barrier_in_a_branch_resumes(self, backend: Any, log: Log, tmp_path: Path) -> None:
        class Total(Barrier[int, int]):
            def regroup(self, tasks: list[int]) -> list[int]:
                return [sum(tasks)]

        def fail_once(n: int) -> int:
            if n == 2 and log.first_time("fail"):
                raise OSError("not now")
            return n

        summed = [Probe(log, "first", fail_once).with_(on_error="skip"), Total(), stage(lambda n: -n)]
        pipeline = Pipeline("p", [Branch({"sum": summed, "all": []})])
        runs = [
            pipeline.run(range(4), backend=on, checkpoint_dir=tmp_path / "c") for on in ("local", backend)
        ]
        assert [run.outputs for run in runs] == [[-4, 0, 1, 2, 3], [-6, 0, 1, 2, 3]]
        assert log.count("call", "task") == {0: 1, 1: 1, 2: 2, 3: 1}
