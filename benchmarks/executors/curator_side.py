"""The workloads on NeMo Curator. This runs in NeMo Curator's own environment."""

import dataclasses
import time

import harness
import workloads
from nemo_curator.backends.ray_actor_pool import RayActorPoolExecutor
from nemo_curator.backends.ray_data import RayDataExecutor
from nemo_curator.backends.xenna import XennaExecutor
from nemo_curator.pipeline import Pipeline
from nemo_curator.stages.base import ProcessingStage
from nemo_curator.stages.resources import Resources
from nemo_curator.tasks import Task

EXECUTORS = {
    "curator ray_data": RayDataExecutor,
    "curator ray_actor_pool": RayActorPoolExecutor,
    "curator xenna": lambda: XennaExecutor({"cpu_allocation_percentage": 1.0}),
}


@dataclasses.dataclass
class Item(Task):
    @property
    def num_items(self):
        return 1

    def validate(self):
        return True


class Apply(ProcessingStage):
    def __init__(self, position, step):
        self.step, self.name = step, f"step{position}"
        self.resources = Resources(cpus=step.cpus, gpus=step.gpus)

    def num_workers(self):
        return self.step.workers

    def process(self, task):
        return Item("benchmark", self.step.function(task.data), task._stage_perf, task._metadata)


class ApplyAfterSetup(Apply):
    """Kept apart because Curator runs a stage without `setup` as Ray Data tasks, which can fuse."""

    def setup(self, worker_metadata=None):
        time.sleep(self.step.setup_s)


def run(contender, workload):
    stages = [(ApplyAfterSetup if step.setup_s else Apply)(n, step) for n, step in enumerate(workload.steps)]
    tasks = [Item("benchmark", n) for n in range(workload.tasks)]
    return [task.data for task in Pipeline("benchmark", stages=stages).run(EXECUTORS[contender](), tasks)]


def run_job(contender, corpus, kept):
    from nemo_curator.stages.text.filters.heuristic import WordCountFilter
    from nemo_curator.stages.text.filters.score_filter import ScoreFilter
    from nemo_curator.stages.text.io.reader import JsonlReader
    from nemo_curator.stages.text.io.writer import JsonlWriter

    class WordsOrNone(WordCountFilter):
        def score_document(self, text):
            return super().score_document(text) if isinstance(text, str) else 0

    stages = [JsonlReader(corpus), ScoreFilter(WordsOrNone(min_words=workloads.MIN_WORDS)), JsonlWriter(kept)]
    if contender == "curator xenna":
        # Xenna runs all stages at once. With their default of one CPU each, they do not fit on two CPUs.
        stages = [*stages[0].decompose(), *stages[1:]]
        stages = [stage.with_(resources=Resources(cpus=0.5)) for stage in stages]
    Pipeline("job", stages=stages).run(EXECUTORS[contender]())


if __name__ == "__main__":
    harness.serve(run, run_job, dashboard=True)  # Its Xenna executor needs the dashboard.
