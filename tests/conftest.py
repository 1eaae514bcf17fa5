import os
import subprocess
import sys
from pathlib import Path

import pytest

ENGINES = ["ray_data", "ray_actor_pool", "xenna"]


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the sample data (../shared/data) is not part of the repository and is absent here")
    return folder


@pytest.fixture(params=ENGINES)
def engine(request):
    pytest.skip("the engines are not written yet")


@pytest.fixture
def run_script():
    def run(path, *args):
        command = [sys.executable, str(path), *map(str, args)]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
