"""The workloads on curator-exec, and as hand-fused bare Ray tasks."""

import json
import time
from pathlib import Path

import harness
import workloads

from curator_exec import Pipeline, ProcessingStage, Resources


class Apply(ProcessingStage):
    def __init__(self, step):
        self.step = step

    def setup(self, worker):
        time.sleep(self.step.setup_s)

    def process(self, task):
        return self.step.function(task)


def pipeline_of(workload):
    stages = [
        Apply(step).with_(resources=Resources(cpus=step.cpus, gpus=step.gpus), num_workers=step.workers)
        for step in workload.steps
    ]
    return Pipeline("benchmark", stages)


def run(contender, workload):
    if contender == "bare":
        return _bare(_fused, [(workload.steps, part) for part in _parts(workload)])
    return pipeline_of(workload).run(range(workload.tasks), backend=contender, progress=False).outputs


def run_job(contender, corpus, kept):
    from curator_exec_stages import JsonlReader, JsonlWriter, WordCountFilter

    if contender == "bare":
        Path(kept).mkdir()
        _bare(_filter_file, [(path, Path(kept, path.name)) for path in Path(corpus).iterdir()])
        return
    stages = [JsonlReader(corpus), WordCountFilter(min_words=workloads.MIN_WORDS), JsonlWriter(kept)]
    Pipeline("job", stages).run(backend=contender, progress=False, collect=False)


def _parts(workload):
    count = min(workload.tasks, 2 * workload.cpus)
    return [range(start, workload.tasks, count) for start in range(count)]


def _bare(function, calls):
    import ray

    remote = ray.remote(function)
    return [output for outputs in ray.get([remote.remote(*call) for call in calls]) for output in outputs]


def _fused(steps, tasks):
    outputs = []
    for task in tasks:
        for step in steps:
            task = step.function(task)
        outputs.append(task)
    return outputs


def _filter_file(source, target):
    with open(source, "rb") as lines, open(target, "wb") as out:
        for line in lines:
            if len((json.loads(line).get("text") or "").split()) >= workloads.MIN_WORDS:
                out.write(line)
    return []


if __name__ == "__main__":
    harness.serve(run, run_job)
