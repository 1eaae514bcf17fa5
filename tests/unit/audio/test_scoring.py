import json

import pytest

from curator_exec import Pipeline, SpecError, StageError
from curator_exec_stages import AudioReader, DiarizationScorer, Diarizer, RttmWriter

pytestmark = pytest.mark.slow  # pyannote takes seconds to import.


class Script(Diarizer):
    """x speaks from 0 to 5 s, and y from 5 to 7 s and from 11 to 12 s."""

    def diarize(self, samples):
        return [turn for turn in [(0, 5, "x"), (5, 7, "y"), (11, 12, "y")] if turn[1] <= len(samples) / 16000]


def rttm(file_id, *turns):
    return "".join(f"SPEAKER {file_id} 1 {a} {b - a} <NA> <NA> {who} <NA> <NA>\n" for a, b, who in turns)


TRUTH = rttm("a", (1, 4, "A"), (3, 10, "B"))


def score(folder, checkpoint_dir=None, output=None, mode="update", **options):
    output = output or folder.parent / "out"
    scorer = DiarizationScorer(output / "scores", mode=mode, **{"collar_s": 0, **options})
    pipeline = Pipeline(
        "score", [AudioReader(folder), Script(), scorer, RttmWriter(output / "rttm", mode=mode)]
    )
    result = pipeline.run(backend="local", checkpoint_dir=checkpoint_dir)
    return json.loads((output / "scores" / "summary.json").read_text()), result


def parts(found):
    return tuple(found[part] for part in ("speech_s", "missed_s", "false_alarm_s", "confusion_s"))


@pytest.mark.parametrize(
    ("uem", "options", "expected"),
    [
        ("", {}, (10, 4, 0, 1)),  # Scored from 1 to 10 s. Missed: 3-4 and 7-10. Confused: 4-5.
        ("a 1 0 12", {}, (10, 4, 2, 1)),  # 0-1 and 11-12 are now false alarms.
        ("a 1 0 3\na 1 2 6", {}, (6, 1, 1, 1)),
        ("", {"skip_overlap": True}, (8, 3, 0, 1)),
        ("", {"collar_s": 0.25}, (8, 3.25, 0, 0.75)),
    ],
)
def test_scores_worked_out_on_paper(uem, options, expected, make):
    summary, _ = score(make({"a.wav": 12, "a.rttm": TRUTH, "a.uem": uem}), **options)
    assert parts(summary["total"]["diarizer"]) == expected
    assert summary["total"]["diarizer"]["der"] == pytest.approx(sum(expected[1:]) / expected[0], abs=1e-6)


def test_a_rerun_replaces_the_summary_with_an_equal_one(make):
    folder = make({"a.wav": 12, "a.rttm": TRUTH, "a.uem": "a 1 0 12"})
    assert score(folder)[0] == score(folder)[0]
    assert len(score(folder, mode="append")[0]["recordings"]) == 2


def test_the_baselines(make):
    summary, _ = score(make({"a.wav": 12, "a.rttm": TRUTH, "a.uem": "a 1 0 12"}))
    assert parts(summary["total"]["one_speaker"]) == (10, 1, 3, 2)
    assert parts(summary["total"]["one_speaker_on_speech"]) == (10, 4, 2, 2)


def test_chat_scores_like_rttm_and_a_speaker_never_overlaps_themselves(make):
    chat = "*A:\tso . \x151000_4000\x15\n*B:\tyes . \x153000_8000\x15\n*B:\tno . \x157500_10000\x15\n"
    summary, _ = score(make({"a.wav": 12, "a.cha": chat}))
    assert parts(summary["total"]["diarizer"]) == (10, 4, 0, 1)


def test_the_total_weighs_by_speech_and_lists_what_was_not_scored(make, tmp_path):
    files = {"a.wav": 12, "b.wav": 5, "quiet.wav": 5, "none.wav": 1, "quiet.rttm": ""}
    summary, _ = score(make({**files, "all.rttm": TRUTH + rttm("b", (0, 5, "C"))}))
    assert {r["name"]: r["diarizer"]["der"] for r in summary["recordings"]} == {
        "a": 0.5,
        "b": 0,
        "quiet": None,
    }
    assert parts(summary["total"]["diarizer"]) == (15, 4, 5, 1)
    assert summary["no_reference"] == ["none"]
    written = {path.name: path.read_text() for path in (tmp_path / "out" / "rttm").glob("*.rttm")}
    assert (written["b.rttm"], written["none.rttm"]) == (
        "SPEAKER b 1 0.000 5.000 <NA> <NA> x <NA> <NA>\n",
        "",
    )


def test_a_resumed_run_redoes_what_changed_and_totals_everything(make, tmp_path):
    folder = make({"a.wav": 12, "a.rttm": TRUTH, "b.wav": 5, "b.rttm": rttm("b", (0, 5, "C")), "gone.wav": 1})
    score(folder, tmp_path / "checkpoint")
    make({"b.rttm": rttm("b", (0, 4, "C"), (4, 5, "D")), "c.wav": 1})
    (folder / "gone.wav").unlink()
    resumed, result = score(folder, tmp_path / "checkpoint", mode="overwrite")
    assert [path.rpartition("/")[2] for path in result.outputs] == ["a.rttm", "b.rttm", "c.rttm"]
    assert result.sources_skipped == 1
    assert resumed == score(folder, output=tmp_path / "fresh")[0]
    assert parts(resumed["total"]["diarizer"]) == (15, 4, 0, 2)


def test_a_reference_longer_than_its_recording_is_an_error(make):
    with pytest.raises(StageError, match=r"a\.rttm has speech until 10 s, but .*a\.wav lasts 5 s"):
        score(make({"a.wav": 5, "a.rttm": TRUTH}))


def test_earlier_output_is_never_taken_for_a_reference(make):
    folder = make({"a.wav": 12})
    for _ in range(2):
        assert score(folder, output=folder / "out")[0]["no_reference"] == ["a"]


def test_references_are_never_overwritten(make):
    folder = make({"a.wav": 12, "a.rttm": TRUTH})
    with pytest.raises((SpecError, StageError), match="holds this run's input"):
        Pipeline("p", stages=[AudioReader(folder), Script(), RttmWriter(folder)]).run(backend="local")
    assert (folder / "a.rttm").read_text() == TRUTH


@pytest.mark.parametrize("last", [RttmWriter, DiarizationScorer])
def test_a_missing_diarizer_is_named(last, make, tmp_path):
    with pytest.raises(StageError, match="put a diarizer before this stage"):
        Pipeline("p", stages=[AudioReader(make({"a.wav": 1})), last(tmp_path / "out")]).run(backend="local")
