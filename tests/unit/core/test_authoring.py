import dataclasses
import pickle

import attrs
import cloudpickle
import pytest

from curator_exec import CompositeStage, Pipeline, Placement, ProcessingStage, Resources, SpecError, stage
from curator_exec._model.settings import Autoscale, Fixed, PerNode


class Plain(ProcessingStage):
    def process(self, task):
        return task


class Two(Plain):
    def num_workers(self):
        return 2


@dataclasses.dataclass(frozen=True, slots=True)
class Data(ProcessingStage):
    factor: int = 2

    def process(self, task):
        return task * self.factor


@attrs.frozen
class Attrs(ProcessingStage):
    factor: int = 2

    def process(self, task):
        return task * self.factor


def settings_of(one):
    return Pipeline("p", [one]).compile().steps[0].settings


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ({"num_workers": 0}, "num_workers=0: use a whole number"),
        ({"num_workers": True}, "num_workers=True"),
        ({"num_workers": 2.5}, "num_workers=2.5"),
        ({"num_workers_per_node": 1.5}, "num_workers_per_node=1.5"),
        ({"num_workers_per_node": float("nan")}, "num_workers_per_node=nan"),
        ({"num_workers": 1, "num_workers_per_node": 1}, "different kinds of sizing"),
        ({"num_workers_per_node": 1, "max_workers": 3}, "different kinds of sizing"),
        ({"min_workers": 3, "max_workers": 2}, "min_workers=3 is above max_workers=2"),
        ({"initial_workers": 5, "max_workers": 2}, "initial_workers=5 is above"),
        ({"batch_size": None}, "batch_size=None"),
        ({"max_calls": -1}, "max_calls=-1"),
        ({"retries": "3"}, "retries='3'"),
        ({"timeout_s": 0}, "timeout_s=0"),
        ({"on_error": "ignore"}, 'use "raise" or "skip"'),
        ({"max_failures": 1}, 'add on_error="skip"'),
        ({"resources": {"cpus": 1}}, "use Resources"),
        ({"resources": Resources(gpus=1.5)}, "resources.gpus=1.5"),
        ({"resources": Resources(cpus=-1)}, "resources.cpus=-1"),
        ({"resources": Resources(gpus=1, gpu_memory_gb=4)}, "keep one"),
        ({"resources": Resources(custom={"GPU": 1})}, r"use Resources\(gpus"),
        ({"resources": Resources(custom={"neuron_cores": 0.5})}, "cannot be shared"),
        ({"env": {"N": 1}}, "env={'N': 1}"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "0"}}, "follows the request"),
        ({"labels": {"zone": "a b"}}, "labels="),
        ({"labels": {"zone": "in(a,-b)"}}, "a letter or digit at each end"),
        ({"labels": {"zone": "x" * 64}}, "up to 63"),
        ({"labels": {"my zone": "a"}}, "for 'my zone' use a name"),
        ({"labels": {"a/b/c": "a"}}, "for 'a/b/c' use a name"),
        ({"resources": Resources(custom={"gpu_group_a": 1})}, "for placement groups"),
        ({"concurrency": 0}, "concurrency=0: use a whole number"),
        ({"rate_limit": float("inf")}, "rate_limit=inf: use a number of calls per second"),
        ({"placement": Placement(soft=True)}, "no node to prefer"),
        ({"num_worker": 2}, "Did you mean 'num_workers'"),
    ],
)
def test_a_bad_value_is_refused_with_stage_field_value_and_fix(changes, shown):
    with pytest.raises(SpecError, match=f"stage 'Plain': .*{shown}"):
        Plain().with_(**changes)


def test_labels_in_the_syntax_of_ray_are_accepted():
    labels = {"ray.io/accelerator-type": "!in(A100, H100)", "zone": "eu_west.1", "spot": ""}
    assert settings_of(Plain().with_(labels=labels)).labels == labels


def test_every_problem_is_listed():
    with pytest.raises(ValueError, match="3 problems") as caught:
        stage(str, retries=-1, batch_size=0, timeout_s="x")
    assert len(caught.value.problems) == 3


@pytest.mark.parametrize("field", ["num_workers", "num_workers_per_node"])
def test_sizing_methods_cannot_be_numbers(field):
    with pytest.raises(SpecError, match=f"def {field}"):
        type("Bad", (Plain,), {field: 2})()
    with pytest.raises(SpecError, match=rf"with_\({field}=2\)"):
        setattr(Plain(), field, 2)


def test_two_kinds_in_one_class_are_refused_on_construction():
    class Both(Plain):
        max_workers = 3

        def num_workers_per_node(self):
            return 1

    with pytest.raises(SpecError, match="different kinds"):
        Both()


def test_a_subclass_or_a_later_change_replaces_the_kind():
    class Elastic(Two):
        max_workers = 3

    assert settings_of(Two()).sizing == Fixed(2)
    assert settings_of(Elastic()).sizing == Autoscale(1, 3, 1)
    assert settings_of(Elastic().with_(min_workers=2)).sizing == Autoscale(2, 3, 2)
    assert settings_of(Elastic().with_(num_workers_per_node=0.5)).sizing == PerNode(0.5)
    assert settings_of(Two().with_(num_workers=None)).sizing is None


@pytest.mark.parametrize("kind", [Data, Attrs])
def test_dataclass_and_attrs_stages_keep_their_changes(kind):
    original = kind(3)
    changed = pickle.loads(cloudpickle.dumps(original.with_(retries=2, num_workers=4)))
    assert (changed.retries, changed.num_workers(), original.retries) == (2, 4, 0)
    assert changed.params() == {"factor": 3}
    assert Pipeline("p", [changed]).run([2], backend="local").outputs == [6]


def test_engine_dictionaries_are_refused_with_replacements():
    class Ported(Plain):
        def xenna_stage_spec(self):
            return {"num_workers_per_node": 2}

    with pytest.raises(SpecError, match=r"def num_workers_per_node\(self\)"):
        Ported()


def test_a_composite_is_tuned_on_a_copy():
    class Pair(CompositeStage):
        def decompose(self):
            return [Plain(), Two()]

    class Outer(CompositeStage):
        def decompose(self):
            return [Pair(), Data()]

    outer = Outer()
    tuned = Pipeline("p", [outer.with_({"Two": {"num_workers": 5}})]).compile()
    assert [(s.name, s.settings.sizing) for s in tuned.stages] == [
        ("Plain", None),
        ("Two", Fixed(5)),
        ("Data", None),
    ]
    assert Pipeline("p", [outer]).compile().stages[1].settings.sizing == Fixed(2)
    with pytest.raises(SpecError, match="Did you mean 'Two'"):
        outer.with_({"Twoo": {"retries": 1}})


def test_zero_gpus_is_the_default():
    assert settings_of(Plain().with_(resources=Resources(gpus=0))) == settings_of(Plain())
