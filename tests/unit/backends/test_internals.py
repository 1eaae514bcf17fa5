"""Ray's private parts. scripts/test-ray runs these on the oldest and the newest release too."""

import ast
import re
from pathlib import Path

import pytest

import curator_exec_backends
from curator_exec import BackendError
from curator_exec_backends._ray import internals

PATCHES = [
    internals.private_start,
    internals.without_log_monitor,
    internals.without_upload,
    internals.without_death_reports,
    internals.with_quiet_core,
]


@pytest.fixture(autouse=True)
def keep_the_token(monkeypatch):
    """This process may be connected to the shared cluster."""
    monkeypatch.setattr(internals, "forget_token", lambda: None)
    monkeypatch.delenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", raising=False)


def names_in_force():
    from ray._private import node, ray_constants, utils, worker

    return [dict(vars(owner)) for owner in (node.Node, ray_constants, utils, worker)]


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.__name__)
def test_each_patch_takes_hold_and_is_undone(patch):
    before = names_in_force()
    with patch():
        assert names_in_force() != before
    assert names_in_force() == before


def test_ray_is_not_started_if_the_metadata_probe_cannot_be_stopped(monkeypatch):
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    with pytest.raises(BackendError, match=r"Ray \S+ has no start_api_server"), internals.private_start():
        pytest.fail("the block was entered")


@pytest.mark.slow
def test_a_dataset_has_every_setting_that_is_changed():
    import ray.data

    context = ray.data.DataContext.get_current().copy()
    internals.tune_dataset(context, may_shrink=True)
    assert context.target_max_block_size == 1


@pytest.mark.usefixtures("cluster")
def test_the_questions_have_answers():
    assert internals.is_on_a_node()
    assert Path(internals.session_folder()).is_dir()
    assert any("CPU" in free for free in internals.free_resources().values())
    assert (internals.autoscaler_version(), internals.infeasible_groups()) == (None, set())


def test_no_other_module_imports_a_private_part_of_ray():
    root, private = (
        Path(curator_exec_backends.__file__).parent,
        re.compile(r"ray\b.*\.(_|core\b|experimental\b)"),
    )
    found = {
        str(path.relative_to(root))
        for path in root.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
        if private.match(f"{getattr(node, 'module', '')}.{alias.name}".lstrip("."))
    }
    assert found == {"spark/_node.py"}
