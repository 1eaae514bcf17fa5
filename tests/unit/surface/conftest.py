import json
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

from curator_exec._cli.main import main

STAGES = """
import dataclasses, enum, json, pathlib
from collections.abc import Callable, Mapping, Sequence
from curator_exec import Barrier, CompositeStage, ProcessingStage, Resources, stage

@dataclasses.dataclass
class Add(ProcessingStage):
    amount: int = 1
    def process(self, task):
        return task + self.amount

@dataclasses.dataclass
class Save(ProcessingStage):
    path: str
    def process(self, task):
        with open(self.path, "a") as file:
            print(json.dumps(task), file=file)

class Embed(ProcessingStage):
    resources = Resources(cpus=2, gpus=0.5, custom={"chips": 1})
    env = {"KEPT": "1", "GONE": "1"}
    def num_workers(self):
        return 1
    def process(self, task):
        return task

class Both(CompositeStage):
    def decompose(self):
        return [Add().with_(name="first"), Embed()]

class Gather(Barrier):
    def regroup(self, tasks):
        return tasks

class Colour(enum.Enum):
    RED = "red"

class Typed(Add):
    def __init__(
        self, text: str = "", count: int = 0, share: float = 0, switch: bool = False, optional: str | None = "",
        names: Sequence[str] = (), pair: tuple[int, ...] = (), folder: pathlib.Path | None = None,
        limits: Mapping[int, float] | None = None, function: Callable | None = None, colour: Colour | None = None,
        plain_switch=True, anything=None, batch_size: int = 1,
    ):
        self.given = {name: value for name, value in locals().items() if name != "self"}
        self.batch_size = batch_size

class Derived(Typed):
    def __init__(self, own: int = 0, **others):
        super().__init__(**others)

class Broken(Add):
    def __init__(self):
        raise KeyError("no model")

@stage
def invert(task):
    return 1 / task

def undecorated(task):
    return task

def adder(amount: int):
    return Add(amount)
"""

PLUG_INS = """
import contextlib, attrs
from curator_exec import Pipeline, SpecError, stage
from curator_exec.backend import Note, Plan, PoolPlan, StepPlan
from curator_exec_backends.local import LocalBackend

events = []

@attrs.frozen(kw_only=True)
class TunedPlan(PoolPlan):
    depth: int

@attrs.frozen
class Tuned(LocalBackend):
    name = "tuned"
    single_process = False
    depth: int = 1
    def translate(self, spec, cluster):
        return Plan(steps=[TunedPlan.of(step, depth=self.depth, child_process=True) for step in spec.steps])
    def open(self, spec, address, verbose):
        events.append(("open", self.depth, address))
        return super().open(spec, address, verbose)

class Absent(LocalBackend):
    name = "absent"
    def missing(self):
        return "install the engine"

class Refusing(LocalBackend):
    name = "refusing"
    def translate(self, spec, cluster):
        steps = [StepPlan(notes=[Note("env", "unsupported", "no")]) for _ in spec.steps]
        return Plan(steps=steps, scheduler="a rota", reason="it is Monday")

@attrs.frozen
class Foreign:
    amount: int

def convert(found):
    if isinstance(found, Foreign):
        return stage(lambda task: task + found.amount)
    if isinstance(found, list):
        return Pipeline("foreign", map(convert, found))

@contextlib.contextmanager
def farm(machines: int, share: float = 1):
    if machines > 9:
        raise SpecError(f"machines={machines}: the farm has 9")
    events.append(("start", machines, share))
    try:
        yield "farm-address"
    finally:
        events.append("stop")
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Works in an empty folder that holds mine.py, and writes files there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CURATOR_EXEC_BACKEND", "local")
    monkeypatch.delenv("COLUMNS", raising=False)

    def write(name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return name

    write("mine.py", STAGES)
    yield write
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def command(write, capsys):
    def run(*words):
        status = main([str(word) for word in words])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def refusal(command):
    """The message of a command line that must be refused."""

    def run(*words):
        done = command(*words)
        assert done.status == 2, done
        assert "Traceback" not in done.err
        return done.err

    return run


@pytest.fixture
def explained(command):
    def run(*words):
        done = command("explain", *words, "--json")
        assert done.status == 0, done.err
        return json.loads(done.out)

    return run


@pytest.fixture
def settings(explained):
    """Each stage's settings, by name."""

    def run(*words):
        steps = [s for phase in explained(*words, "--backend", "local")["phases"] for s in phase["steps"]]
        return {stage["name"]: stage["settings"] for step in steps for stage in step["stages"]}

    return run


@pytest.fixture
def saved():
    return lambda path="out": sorted(map(json.loads, Path(path).read_text().splitlines()))


@pytest.fixture
def plug_ins(write, monkeypatch):
    """Installs backends and cluster sections, and gives the list of what happens to them."""
    write("site/plug_ins.py", PLUG_INS)
    write("site/plug_ins-1.dist-info/METADATA", "Name: plug_ins\nVersion: 1\n")
    write(
        "site/plug_ins-1.dist-info/entry_points.txt",
        """
        [curator_exec.backends]
        tuned = plug_ins:Tuned
        absent = plug_ins:Absent
        refusing = plug_ins:Refusing
        unloadable = no_such_module:Backend
        [curator_exec.converters]
        foreign = plug_ins:convert
        [curator_exec.clusters]
        farm = plug_ins:farm
        unloadable = no_such_module:start
        """,
    )
    monkeypatch.syspath_prepend(Path("site").absolute())
    monkeypatch.delenv("CURATOR_EXEC_BACKEND")
    return __import__("plug_ins").events
