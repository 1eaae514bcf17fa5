"""DocumentFilter as a base for users' rules, and what filters tell a preview."""

import dataclasses
import json

import pytest

import curator_exec_stages as stages
from curator_exec import Pipeline, SpecError, StageError
from curator_exec_stages import DocumentBatch, DocumentFilter

ROWS = [{"text": "fine", "up": 2, "down": 1}, {"text": "LOUD", "up": 0, "down": 1}, {"up": 1, "down": 0}]


@dataclasses.dataclass
class Shouting(DocumentFilter):
    most: float = 0.5

    def drop_reason(self, text):
        share = sum(map(str.isupper, text)) / len(text)
        return ("shouting", f"{share} capitals") if share > self.most else None


class Votes(DocumentFilter):
    def __init__(self, field="up"):
        self.field = field

    def inputs(self):
        return (self.field, "down")

    def drop_reasons(self, batch):
        return (
            "disliked" if (up or 0) < down else None
            for up, down in zip(*map(batch.column, self.inputs()), strict=True)
        )


def run(stage, rows=ROWS):
    return Pipeline("t", [stage]).run([DocumentBatch(rows)], backend="local")


def previewed(stage, text):
    return Pipeline("t", [stage]).preview([DocumentBatch([{"text": text}])])


def test_a_rule_on_one_text_gets_counts_and_dropped_rows(tmp_path):
    result = run(Shouting(write_dropped=tmp_path))
    assert (result.outputs[0].to_pylist(), result.stages["Shouting"].drops) == (
        ROWS[:1],
        {"shouting": 1, "no_text": 1},
    )
    [file] = tmp_path.glob("*.jsonl")
    assert [json.loads(line)["drop_reason"] for line in file.read_text().splitlines()] == [
        "shouting",
        "no_text",
    ]


def test_a_rule_on_a_batch_needs_the_fields_that_it_declares_and_no_text():
    assert run(Votes(), [{"up": 0, "down": 1}]).stages["Votes"].drops == {"disliked": 1}
    with pytest.raises(StageError, match="no row has the field 'ups'"):
        run(Votes("ups"))


def test_a_checkpoint_sees_a_subclasss_options():
    assert (Shouting(0.1).params()["most"], Votes("a").params()["field"]) == (0.1, "a")
    assert Votes().with_(retries=2, name="other").params() == Votes().params()


@pytest.mark.parametrize("verdict", [True, False, "", (False, "why")])
def test_a_verdict_that_is_no_reason_is_an_error(verdict):
    class Wrong(DocumentFilter):
        def drop_reason(self, text):
            return verdict

    with pytest.raises(StageError, match=r"row 1.*return a reason as text, or None"):
        run(Wrong())


def test_a_filter_without_a_rule_is_refused():
    with pytest.raises(SpecError, match="define drop_reason"):
        DocumentFilter()


@pytest.mark.parametrize(
    ("stage", "text", "reason", "detail"),
    [
        (Shouting(), "ABCd", "shouting", "0.75 capitals"),
        (stages.WordCountFilter(max_words=2), "a " * 40, "too_many_words", "40 > max_words=2"),
        (stages.GopherQualityFilter(), "a b c", "too_few_words", "3 < min_words=50"),
        (stages.GopherRepetitionFilter(), "a\na", "duplicate_lines", "0.5 > max_duplicate_lines=0.3"),
        (stages.C4Filter(), "Menu\nIt is late.", "too_few_sentences", "1 < min_sentences=5"),
        (stages.FineWebFilter(), "Menu", "few_punctuated_lines", "0 < min_punctuated_lines=0.12"),
        (stages.FunctionScorer(len, min_score=5), "abc", "low_score", "3 < min_score=5"),
        (stages.FunctionFilter(str.isdigit), "a", "rejected", "returned False"),
    ],
)
def test_a_preview_gets_the_row_as_it_came_and_the_measured_value(stage, text, reason, detail, capsys):
    previewed(stage, text)
    assert f"  {reason}: {detail}\n    text: {text!r}\n" in capsys.readouterr().out


def test_a_preview_writes_no_dropped_rows(tmp_path):
    assert previewed(stages.WordCountFilter(2, write_dropped=tmp_path / "dropped"), "a").outputs
    assert not list(tmp_path.iterdir())
