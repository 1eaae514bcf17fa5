import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def stored_runs(tmp_path_factory):
    """The folder with all the stored runs of a release. Tests copy a run before they change it."""
    unpacked = {}

    def of(release):
        if release not in unpacked:
            unpacked[release] = tmp_path_factory.mktemp("released")
            with tarfile.open(Path(__file__).with_name(f"runs_{release}.tar.xz")) as archive:
                archive.extractall(unpacked[release], filter="data")
        return unpacked[release]

    return of
