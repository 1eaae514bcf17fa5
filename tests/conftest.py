import gc
import os
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

from curator_exec._planning.registry import find_backend

pytest_plugins = ["stores"]
SLOW = Path(__file__).parent / "slow"
ENGINES = ["ray_data", "ray_actor_pool", "xenna"]
# Parts of the conformance suite. The others try the driver and the runner, which are the same code on every engine.
ON_EVERY_ENGINE = (
    "Placing.",
    "Deaths.",
    "Concurrency.",
    "Workers.",
    "Semantics.",
    "Resuming.test_a_stopped_run",
)
_CLUSTER_VARIABLES = ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # An S3 client without keys would ask the cloud for some.


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="leave out slow tests, and all that need a cluster")
    parser.addoption(
        "--all-engines", action="store_true", help="run every test that needs an engine on each of them"
    )


def pytest_make_parametrize_id(val, argname):
    """An archive's bytes hold the time, and parallel workers must agree on the names of tests."""
    return argname if isinstance(val, bytes) else None


@pytest.hookimpl(tryfirst=True)  # So that -m sees the marks.
def pytest_collection_modifyitems(config, items):
    """To save time, a test gets one engine, chosen by its name, unless it is about what the engines do differently."""

    def is_spare(item):
        if "engine" not in item.fixturenames or item.function.__qualname__.startswith(ON_EVERY_ENGINE):
            return False
        chosen = ENGINES[zlib.crc32(f"{item.path.name}{item.originalname}".encode()) % len(ENGINES)]
        return item.callspec.params["engine"] != chosen

    for item in items:
        if {"cluster", "engine"} & set(item.fixturenames) or SLOW in item.path.parents:
            item.add_marker("slow")

    def is_left_out(item):
        if config.getoption("--fast") and item.get_closest_marker("slow"):
            return True
        return not config.getoption("--all-engines") and is_spare(item)

    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


def pytest_collection_finish():
    gc.freeze()  # Every full collection would otherwise walk all that the test modules have imported.


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the sample data (../shared/data) is not part of the repository and is absent here")
    return folder


@pytest.fixture(scope="session")
def cluster(request):
    """A head without CPUs; "large" with 4 CPUs, 2 GPUs and 2 neuron cores; "small" with 2 CPUs and 2 cores."""
    from curator_exec_backends.testing import SimulatedCluster

    scraped = any(item.path.name == "test_metrics.py" for item in request.session.items)
    with SimulatedCluster.standard(metrics=scraped) as started:
        yield started


@pytest.fixture(params=ENGINES)
def engine(request):
    """Each engine's name, with this process connected to the shared cluster."""
    if missing := find_backend(request.param).missing():
        pytest.skip(missing)
    request.getfixturevalue("cluster")
    return request.param


@pytest.fixture
def no_cluster_env():
    """The environment for a child process that must not find the shared cluster."""
    return {name: value for name, value in os.environ.items() if name not in _CLUSTER_VARIABLES}


@pytest.fixture
def run_script():
    def run(path, *args, env=None):
        command = [sys.executable, str(path), *map(str, args)]
        done = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
