"""What curator-exec leaves alone in the caller's process, and how its embedded cluster behaves."""

import re
import shutil
import subprocess
import sys
import textwrap

import pytest

from curator_exec._planning.registry import find_backend

_KEPT = ("RAY_TMPDIR", "RAY_worker_niceness")
STATE = """
import logging, os, signal, sys, threading
from loguru import logger

def state():
    handlers = list(logging.root.handlers), list(logger._core.handlers), sys.excepthook
    return dict(os.environ), handlers, signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
"""


def python(tmp_path, code, env=None, prefix=()):
    (tmp_path / "main.py").write_text(STATE + textwrap.dedent(code))
    command = [*prefix, sys.executable, tmp_path / "main.py"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done


def test_importing_and_explaining_load_no_engine_and_change_nothing(tmp_path):
    python(
        tmp_path,
        """
        before = state(), threading.active_count(), list(sys.path)
        import curator_exec, curator_exec_stages
        assert (state(), threading.active_count(), sys.path) == before
        str(curator_exec.Pipeline("p", [curator_exec.stage(abs)]).explain())
        assert not {"ray", "cosmos_xenna", "pyarrow", "numpy"} & sys.modules.keys()
        """,
    )


def test_by_default_one_machine_does_without_ray(tmp_path, no_cluster_env):
    python(
        tmp_path,
        """
        from curator_exec import Pipeline, stage
        from curator_exec.pool import Pool

        pipeline = Pipeline("p", [stage(abs)])
        assert pipeline.run([-1]).backend == pipeline.stream([-1]).result.backend == "multiprocess"
        assert pipeline.stream([-1], address="auto").result.backend == "ray_data"
        assert list(pipeline.explain("auto").to_dict()["backends"]) == ["multiprocess"]
        with Pool(1) as pool:
            assert pool.map(abs, [-1]) == [1]
        assert "ray" not in sys.modules
        """,
        env=no_cluster_env,
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ray_data", "xenna"])
def test_the_embedded_cluster_stays_on_loopback_and_leaves_nothing(backend, tmp_path, no_cluster_env):
    if missing := find_backend(backend).missing():
        pytest.skip(missing)
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    (home := tmp_path / "home").mkdir()
    (tmp_path / "helpers.py").write_text("def double(n):\n    return 2 * n\n")
    env = {
        name: value for name, value in no_cluster_env.items() if not name.startswith("RAY_") or name in _KEPT
    }
    trace = tmp_path / "trace"
    done = python(  # strace returns only when every process that it follows has ended.
        tmp_path,
        f"""
        import helpers
        from curator_exec import Pipeline, stage

        before = state()
        assert Pipeline("p", [stage(helpers.double)] * 10).run([1, 2], backend={backend!r}).outputs == [1024, 2048]
        assert state() == before
        assert not sys.modules["ray"].is_initialized()
        """,
        env={**env, "HOME": str(home)},
        prefix=[
            "strace",
            "-f",
            "--seccomp-bpf",
            "-qq",
            "-e",
            "trace=bind,connect,sendto,sendmsg,sendmmsg",
            "-o",
            trace,
        ],
    )
    calls = re.findall(
        r'(bind|connect|send\w+)\(.*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace.read_text()
    )
    assert {"bind", "connect"} <= {call for call, _ in calls}
    assert {address for _, address in calls} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not list(home.iterdir())
    said = [
        line for line in (done.stdout + done.stderr).splitlines() if not line.startswith("curator-exec: p")
    ]
    assert len(said) <= 2, said


def test_modules_beside_the_script_reach_workers_that_lack_them(tmp_path, cluster):
    (tmp_path / "stages.py").write_text("def shout(text):\n    import words\n    return text + words.MARK\n")
    (tmp_path / "words.py").write_text("MARK = '!'\n")
    python(
        tmp_path,
        """
        import pathlib, stages
        from curator_exec import Pipeline, stage

        def inputs():  # By the second input the run has begun. From then on only the shipped copies exist.
            yield "a"
            for name in ("stages.py", "words.py"):
                pathlib.Path(__file__).with_name(name).unlink()
            yield "b"

        before = state()
        assert Pipeline("p", [stage(stages.shout)]).run(inputs(), backend="ray_actor_pool").outputs == ["a!", "b!"]
        assert state() == before
        """,
    )


def test_the_callers_connection_stays_alive(cluster):
    import ray

    from curator_exec import Pipeline, SpecError, stage

    pipeline, held = Pipeline("p", [stage(lambda refs: ray.get(refs[0]))]), ray.put("mine")
    assert pipeline.run([[held]], backend="ray_actor_pool").outputs == ["mine"]
    with pytest.raises(SpecError, match="this process is connected to Ray at"):
        pipeline.run([1], backend="ray_actor_pool", address="127.0.0.1:1")
    assert ray.get(held) == "mine"


@pytest.mark.slow
def test_an_address_where_nothing_answers_fails_at_once(tmp_path, no_cluster_env):
    python(
        tmp_path,
        """
        import socket, pytest
        from curator_exec import BackendError, Pipeline, stage

        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            with pytest.raises(BackendError, match="no Ray cluster answers"):
                Pipeline("p", [stage(abs)]).run([1], backend="ray_actor_pool", address="%s:%d" % unused.getsockname())
        """,
        env=no_cluster_env,
    )
