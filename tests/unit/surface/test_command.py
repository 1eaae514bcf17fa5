"""Flags, the choice of backend and cluster, messages and exit statuses."""

import json
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import attrs
import pytest
import yaml

from curator_exec import Pipeline, RunResult
from curator_exec._driver.options import RunOptions

JOB = "inputs: [1, 0, 2]\nstages: ['mine:invert', {type: 'mine:Save', path: out}]\n"
FINE = "inputs: [1]\nstages: ['mine:Add']\n"


@pytest.fixture
def options(write, command, monkeypatch):
    """The keywords that the command passes to `Pipeline.run`."""
    calls = []

    def record(self, inputs, **keywords):
        calls.append(keywords)
        return RunResult(name="", backend="", run_id="")

    def run(text, *flags):
        done = command("run", write("p.yaml", FINE + text), *flags)
        assert done.status == 0, done.err
        return calls.pop()

    monkeypatch.setattr(Pipeline, "run", record)
    return run


def test_every_run_option_has_a_key_and_a_flag_that_wins(options):
    text = (
        "address: a\ncheckpoint_dir: ~/c\nkey: json:dumps\nkeep_failed: f\nfuse: no\nstartup_timeout_s: 1e3\n"
        "grace_s: 2\non_change: keep\nprogress: on\nreport: r.json\nverbose: false\nwrite_dropped: d\n"
        "shard: 1/4\n"
    )
    found = options(text)
    assert found.keys() == attrs.fields_dict(RunOptions).keys()
    assert found | {"backend": None} == {
        "backend": None,
        "address": "a",
        "checkpoint_dir": str(Path.home() / "c"),
        "on_change": "keep",
        "key": json.dumps,
        "keep_failed": True,
        "fuse": False,
        "startup_timeout_s": 1000,
        "grace_s": 2,
        "progress": True,
        "report": "r.json",
        "verbose": False,
        "write_dropped": "d",
        "shard": "1/4",
        "collect": False,
    }
    flags = "--address b --checkpoint-dir 007 --key json:loads --fuse --startup-timeout inf --grace=.5 -qv"
    assert options(text, *flags.split(), "--report", "r.html", "--on-change", "redo") == found | {
        "on_change": "redo",
        "address": "b",
        "checkpoint_dir": "007",
        "key": json.loads,
        "fuse": True,
        "grace_s": 0.5,
        "startup_timeout_s": float("inf"),
        "progress": False,
        "verbose": True,
        "report": "r.html",
    }


def test_the_backend_is_the_flags_the_variables_the_files_or_the_default(options, monkeypatch):
    monkeypatch.setenv("CURATOR_EXEC_BACKEND", "ray_actor_pool")
    assert options("backend: not_installed", "--backend", "local")["backend"].name == "local"
    assert options("backend: local")["backend"].name == "ray_actor_pool"
    monkeypatch.delenv("CURATOR_EXEC_BACKEND")
    assert options("backend: local")["backend"].name == "local"
    assert options("address: h:1")["backend"].name == "ray_data"


@pytest.mark.parametrize("text", ["", "backend: auto", "backend: {name: auto, num_cpus: 2}"])
def test_auto_is_ray_data_only_with_a_cluster(options, monkeypatch, text):
    for name in ("CURATOR_EXEC_BACKEND", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    assert options(text)["backend"].name == "multiprocess"
    assert options(text, "--address", "auto")["backend"].name == "ray_data"
    with monkeypatch.context() as changed:
        changed.setenv("RAY_ADDRESS", "h:1")
        assert options(text)["backend"].name == "ray_data"
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    assert options(text)["backend"].name == "ray_data"


def test_a_files_backend_options_go_to_that_backend_only(options):
    text = "backend: {name: ray_data, num_cpus: 3, autoscaling: no, spare_nodes: [{cpus: 8}]}"
    backend = options(text, "--backend", "ray_data")["backend"]
    assert (backend.num_cpus, backend.autoscaling, backend.spare_nodes) == (3, False, [{"cpus": 8}])
    assert options(text, "--backend", "ray_actor_pool")["backend"].num_cpus is None


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", "--backend xena", "--backend: there is no backend 'xena'. Did you mean 'xenna'?"),
        ("backend: raydata", "", "p.yaml:3: there is no backend 'raydata'. Did you mean 'ray_data'?"),
        (
            "backend:\n  name: tuned\n  dept: 2",
            "",
            "p.yaml:5: the backend 'tuned' has no 'dept'. Did you mean",
        ),
        ("backend:\n  name: ray_data\n  num_cpus: -1", "", "p.yaml:5: backend 'ray_data': num_cpus=-1"),
        ("", "--backend absent", "install the engine"),
        ("", "--backend refusing", "does not support env"),
        ("", "--bakend local", "has no flag --bakend. Did you mean '--backend'?"),
        ("", "--checkpoint_dir=c", "Did you mean '--checkpoint-dir'?"),
        ("", "--backend", "expected one argument"),
        ("", "--backend local --grace soon", "--grace: grace_s='soon': use a number"),
        ("", "--backend local --keep-failed p.yaml/a", "p.yaml is a file, not a folder"),
        ("", "--backend local --on-change yes", """on_change='yes': use "keep" or "redo\""""),
        ("", "--backend local --keep-failed p.yaml", "keep_failed='p.yaml' would replace a file"),
        ("", "--backend local --keep-failed r.json --report r.json", "both write to"),
        ("", "--backend local --report r.txt", "r.txt"),
        (
            "farm: {machnes: 2}",
            "--backend tuned",
            "p.yaml:3: farm has no 'machnes'. Did you mean 'machines'?",
        ),
        ("farm:\n  machines: 10", "--backend tuned", "p.yaml:4: machines=10: the farm has 9"),
        ("farm: {machines: 2}\naddress: a", "", "p.yaml:4: farm and address each name a cluster"),
        ("fram: {}", "", "p.yaml:3: unknown key 'fram'. Did you mean 'farm'?"),
    ],
)
def test_a_wrong_choice_is_refused_before_anything_starts(write, refusal, plug_ins, text, flags, message):
    assert message in refusal("run", write("p.yaml", FINE + text), *flags.split())
    assert plug_ins == []


def test_a_misspelt_command_or_file_gets_a_suggestion(write, refusal):
    write("job/pipeline.yaml", FINE)
    assert "Did you mean 'explain'?" in refusal("expalin", "job/pipeline.yaml")
    assert "Did you mean 'job/pipeline.yaml'?" in refusal("run", "job/pipeline.yml")
    assert "job: Is a directory" in refusal("run", "job")
    assert "required: FILE" in refusal("run")


@pytest.mark.parametrize(("job", "status"), [(FINE, 0), (JOB, 1)])
def test_a_cluster_section_is_entered_around_the_run(write, command, plug_ins, job, status):
    file = write("p.yaml", job + "backend: {name: tuned, depth: 4}\nfarm: {machines: 2, share: '0.5'}")
    assert command("run", file).status == status
    assert plug_ins == [("start", 2, 0.5), ("open", 4, "farm-address"), "stop"]


@pytest.mark.parametrize("words", ["explain", "run --backend local", "run --backend tuned --address a"])
def test_a_cluster_section_is_not_loaded_unless_it_is_used(write, command, plug_ins, words):
    assert command(*words.split(), write("p.yaml", FINE + "unloadable: {}")).status == 0


def test_backends_lists_each_with_what_it_lacks(command, plug_ins):
    rows = {row["name"]: row for row in json.loads(command("backends", "--json").out)}
    assert rows["tuned"] == {"name": "tuned", "default": False, "missing": None, "options": ["depth"]}
    assert "no_such_module" in rows["unloadable"]["missing"]
    lines = [" ".join(line.split()) for line in command("backends").out.splitlines()]
    assert {"absent not ready: install the engine", "local ready"} <= set(lines)
    (default,) = (name for name, row in rows.items() if row["default"])
    assert f"{default} ready (what auto, the default, is here)" in lines


def test_a_run_ends_with_its_table_unless_quiet(write, command):
    file = write("p.yaml", FINE)
    assert "Add" in command("run", file).err
    assert vars(command("run", file, "--quiet")) == {"status": 0, "out": "", "err": ""}


def test_skipped_tasks_have_their_own_status_and_can_be_kept(write, command, saved):
    done = command("run", write("p.yaml", JOB), "--set", "invert.on_error=skip", "--keep-failed", "failed")
    assert (done.status, saved()) == (3, [0.5, 1])
    failure = {"stage": "invert", "task_id": "1", "error": "ZeroDivisionError: division by zero", "task": 0}
    assert pickle.loads(Path("failed").read_bytes()) == {"format": 1, "failures": [failure]}


def test_a_pipeline_that_does_not_fit_fails(write, command, plug_ins):
    done = command("run", write("p.yaml", FINE), "--backend", "tuned", "--set", "Add.resources.cpus=1e4")
    assert done.status == 1
    assert "stage 'Add' needs a worker with 10000 CPU" in done.err


def test_a_workers_traceback_is_short_unless_verbose(write, command):
    calls = "".join(f"def f{n}(task):\n    return f{n + 1}(task)\n" for n in range(20))
    write("deep.py", f"import curator_exec\n{calls}f20 = lambda task: 1 / 0\ndeep = curator_exec.stage(f0)")
    file = write("p.yaml", "inputs: [7]\nstages: ['deep:deep']")
    short, full = command("run", file, "-q", "--report", "r.json"), command("run", file, "-q", "--verbose")
    assert (short.status, full.status) == (1, 1)
    assert short.err.startswith(
        "curator-exec: error: stage 'f0' failed on task 0 (input: 7): ZeroDivisionError"
    )
    assert len(short.err.splitlines()) == 8
    assert ("in f19" in short.err, "in f3" in short.err, "in f3" in full.err) == (True, False, True)
    assert "--verbose" in short.err
    assert json.loads(Path("r.json").read_text())["status"] == "failed"


def test_a_failure_names_the_scripts_line(write, command):
    script = """
        from curator_exec import Pipeline, stage
        @stage
        def fail(task):
            raise ValueError(task)
        pipeline = Pipeline("p", [fail])
    """
    assert 'p.py", line 4, in fail\n    raise ValueError(task)' in command("run", write("p.py", script)).err


def test_an_error_of_the_inputs_is_one_line_with_its_place(write, command):
    script = """
        import curator_exec, mine
        pipeline = curator_exec.Pipeline("p", [mine.Add()])
        inputs = (1 // n for n in (1, 0))
    """
    done = command("run", write("p.py", script), "-q")
    assert done.status == 1
    assert "ZeroDivisionError" in done.err.splitlines()[0]
    assert "p.py:3)" in done.err.splitlines()[0]
    assert "Traceback" in command("run", "p.py", "-v").err


@pytest.mark.slow
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_stops_the_run_and_the_same_command_resumes_it(write, saved, sent, status):
    script = """
        import os, signal, time
        from curator_exec import Pipeline, stage
        from curator_exec.toolkit import untracked
        from mine import Save

        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
        untracked("go")

        @stage
        def wait(task):
            if task == 1 and not os.path.exists("go"):
                print("waiting", flush=True)
                time.sleep(200)
            return task

        pipeline, inputs = Pipeline("p", [wait, Save("out")]), [0, 1]
    """
    words = [
        Path(sys.executable).with_name("curator-exec"),
        "run",
        write("p.py", script),
        "--checkpoint-dir",
        "c",
    ]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert "waiting" in process.stdout.readline()
        process.send_signal(sent)
        _, message = process.communicate()
    assert process.returncode == status
    assert "to resume" in message
    assert "Traceback" not in message
    write("go", "")
    assert subprocess.run(words, capture_output=True, check=False).returncode == 0
    assert saved() == [0, 1]


def test_the_pipelines_of_the_cluster_tutorials_load(write, command):
    tutorials = Path(__file__).parents[3] / "tutorials"
    settings, _ = yaml.safe_load_all((tutorials / "kuberay" / "rayjob.yaml").read_text())
    for file in (write("p.yaml", settings["data"]["pipeline.yaml"]), tutorials / "slurm" / "pipeline.yaml"):
        assert "GopherQualityFilter" in command("explain", str(file), "--backend", "ray_data").out
