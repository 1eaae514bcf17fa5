"""Keys, passwords and rows stay out of what a run stores and says."""

import contextlib
import json

import pytest

from curator_exec import Pipeline, ProcessingStage, SpecError, StageError, stage


class Lookup(ProcessingStage):
    """Is careless with its secrets, as libraries often are in their messages."""

    def __init__(self, number):
        self.api_key = f"made-up-key-{number}"
        self.options = {"headers": {"Authorization": f"Bearer made-up-bearer-{number}"}}
        self.url = f"postgresql://jo:made-up-password-{number}@db/pages?sig=made-up-signature-{number}"

    def process(self, task):
        from loguru import logger

        secrets = f"{self.api_key} {self.options} {self.url} {self.env}"
        print("trying", secrets)
        logger.warning("trying {}", secrets)
        if task:
            raise OSError(f"cannot use {secrets}")
        return task


def lookup(number):
    return Lookup(number).with_(env={"DB": f"made-up-variable-{number}"}, on_error="skip")


@pytest.mark.parametrize("report", ["report.json", "report.html"])
def test_a_stages_secrets_reach_no_checkpoint_report_or_log(tmp_path, capfd, report):
    options = {"backend": "local", "checkpoint_dir": tmp_path / "state", "report": tmp_path / report}
    result = Pipeline("p", [lookup(1)]).run([0, 1], progress=True, **options)
    stored = [file.read_bytes().decode("latin-1") for file in tmp_path.rglob("*") if file.is_file()]
    with pytest.raises(SpecError, match="api_key has changed") as refusal:
        Pipeline("p", [lookup(2)]).run([0, 1], **options)
    said = "".join([*capfd.readouterr(), result.summary(), str(refusal.value)])
    assert "cannot use <api_key>" in said
    assert "cannot use" in "".join(stored)
    assert "made-up" not in "".join([said, *stored])


def test_the_error_that_ends_a_run_holds_no_secret():
    with pytest.raises(StageError, match="cannot use <api_key>") as caught:
        Pipeline("p", [lookup(3).with_(on_error="raise")]).run([1], backend="local")
    assert "made-up" not in str(caught.value)


def test_explain_shows_only_the_variables_that_are_known_to_be_harmless():
    env = {"DB": "hunter", "URL": "redis://jo:hunter@cache", "PIN": "4711", "LEVEL": "3", "TZ": "Asia/Tokyo"}
    explanation = Pipeline("p", [stage(str, env=env)]).explain()
    shown = explanation.to_dict()["phases"][0]["steps"][0]["stages"][0]["settings"]["env"]
    assert shown == {"DB": "***", "URL": "***", "PIN": "***", "LEVEL": "3", "TZ": "Asia/Tokyo"}
    assert "hunter" not in f"{explanation} {explanation.to_json()}"
    with pytest.raises(SpecError, match=r"env=\{'DB': '\*\*\*', 'LEVEL': 3\}"):
        stage(str, env={"DB": "hunter", "LEVEL": 3})


def test_what_a_stage_prints_is_otherwise_left_alone(capfd):
    line = "training on https://example.org/search?q=ferry"
    Pipeline("p", [stage(print, env={"MODE": "training"})]).run([line], backend="local")
    assert line in capfd.readouterr().out


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    ("task", "shown"),
    [("Write to jo@example.org", ""), ({"to": "jo@example.org"}, ""), ("raw/a.txt", "'raw/a.txt'")],
)
def test_a_report_names_a_failed_task_without_quoting_its_data(tmp_path, on_error, task, shown):
    pipeline = Pipeline("p", [stage(lambda _: 1 / 0, on_error=on_error)])
    with pytest.raises(StageError) if on_error == "raise" else contextlib.nullcontext():
        pipeline.run([task], backend="local", report=tmp_path / "report.json")
    report = (tmp_path / "report.json").read_text()
    assert json.loads(report)["failures"][0]["input"] == shown
    assert "jo@example.org" not in report
