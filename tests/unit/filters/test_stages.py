"""What all the stages share, and the ones made of a user's function."""

import asyncio
import concurrent.futures
import pickle
import subprocess
import sys

import numpy as np
import pytest
from loguru import logger

import curator_exec_stages as stages
from curator_exec import Pipeline, SpecError, StageError, UnsupportedError
from curator_exec_stages import (
    DocumentBatch,
    FunctionFilter,
    FunctionModifier,
    FunctionScorer,
    JsonlReader,
    JsonlWriter,
    LanguageFilter,
    WordCountFilter,
)

FILTERS = [
    stages.GopherQualityFilter(),
    stages.GopherRepetitionFilter(),
    stages.C4Filter(),
    stages.FineWebFilter(),
    WordCountFilter(min_words=1),
    LanguageFilter(),
    FunctionFilter(str.strip),
    FunctionScorer(len, min_score=1),
]
MODIFIERS = [
    stages.UnicodeRepair(),
    stages.EmailRedactor(),
    stages.PhoneRedactor(),
    FunctionModifier(str.upper),
]
ENGLISH = "The ferry leaves the harbour every hour, and the crossing takes about twenty minutes. "
GERMAN = "Die Fähre verlässt den Hafen jede Stunde, und die Überfahrt dauert etwa zwanzig Minuten. "


def kind(stage):
    return type(stage).__name__


def batch(*texts):
    return DocumentBatch({"text": text} for text in texts)


def run(stage, rows):
    result = Pipeline("test", stages=[stage.with_(name="it")]).run([rows], backend="local")
    return result.outputs[0].to_pylist(), result.stages["it"]


@pytest.mark.parametrize("stage", FILTERS + MODIFIERS, ids=kind)
def test_an_empty_batch_passes_through_a_pickled_stage(stage):
    stage = pickle.loads(pickle.dumps(stage.with_(retries=2)))
    output = stage.process(DocumentBatch([], name="a"))
    assert (len(output), output.name, stage.retries) == (0, "a", 2)


@pytest.mark.parametrize("stage", FILTERS + MODIFIERS, ids=kind)
def test_odd_texts_are_judged_and_every_row_is_accounted_for(stage):
    odd = ["", " ", "\n", "\x00", "\ud800 lone", "\uffff\U0010ffff\x85", "@" * 999, "1 " * 999, "." * 9999]
    rows, stats = run(stage, batch(*odd))
    assert len(rows) + sum(stats.drops.values()) == len(odd)


@pytest.mark.parametrize("stage", FILTERS, ids=kind)
def test_filters_drop_null_and_absent_text(stage):
    rows, stats = run(stage, DocumentBatch([{"text": None}, {"id": 1}]))
    assert (rows, stats.drops) == ([], {"no_text": 2})


@pytest.mark.parametrize("stage", MODIFIERS, ids=kind)
def test_modifiers_pass_null_and_absent_text(stage):
    rows = [{"text": None}, {"id": 1}]
    assert run(stage, DocumentBatch(rows))[0] == rows


def test_missing_text_can_be_kept():
    rows, _ = run(WordCountFilter(min_words=2, on_missing="keep"), batch(None, "a", "a b"))
    assert rows == [{"text": None}, {"text": "a b"}]


@pytest.mark.parametrize(
    ("stage", "line", "message"),
    [
        (WordCountFilter(1, on_missing="error"), '{"id": 2}', "'text' is null or absent"),
        (WordCountFilter(1), '{"text": 23}', r"holds a value \(int\), not text"),
        (stages.EmailRedactor(), '{"text": ["a@example.org"]}', r"\(list\), not text"),
        (FunctionFilter(lambda text: 1 / len(text)), '{"text": ""}', "ZeroDivisionError"),
        (FunctionFilter(lambda text: bool(text) or (False, "why")), '{"text": ""}', "True or False"),
        (FunctionModifier(lambda text: text or None), '{"text": ""}', "must return the new text"),
        (FunctionScorer(lambda text: len(text) or "low", min_score=0), '{"text": ""}', "need a number"),
    ],
)
def test_an_error_names_file_and_line(tmp_path, stage, line, message):
    (tmp_path / "a.jsonl").write_text('{"text": "fine"}\n' * 2 + line + "\n")
    with pytest.raises(StageError, match=rf"a\.jsonl\D+3\b.*{message}"):
        Pipeline("test", stages=[JsonlReader(tmp_path), stage]).run(backend="local")


def test_other_values_can_count_as_missing_and_stay_as_they_are():
    rows = batch(23, "a", ["b"])
    assert run(WordCountFilter(1, on_non_text="missing"), rows)[1].drops == {"no_text": 2}
    assert FunctionModifier(str.upper, on_non_text="missing").process(rows) == batch(23, "A", ["b"])


def test_a_misnamed_text_field_gets_one_warning():
    warnings, stage = [], WordCountFilter(1)
    sink = logger.add(warnings.append, level="WARNING")
    try:
        for rows in ([{"text": None}], [{"body": "a"}], [{"body": "b"}]):
            stage.process(DocumentBatch(rows))
    finally:
        logger.remove(sink)
    assert ["They have body" in warning for warning in warnings] == [True]
    assert len(WordCountFilter(1, text_field="body").process(DocumentBatch([{"body": "a"}]))) == 1


def test_a_task_that_is_no_batch_gets_the_fix():
    with pytest.raises(TypeError, match="expected a DocumentBatch, not str"):
        WordCountFilter(1).process("some text")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: WordCountFilter(), "give min_words, max_words or both"),
        (lambda: WordCountFilter(10, 5), "min_words=10 is above max_words=5"),
        (lambda: WordCountFilter("10"), "min_words='10'"),
        (lambda: WordCountFilter(1, on_missing="skip"), "on_missing='skip'"),
        (lambda: WordCountFilter(1, write_dropped=True), "write_dropped=True"),
        (lambda: stages.GopherQualityFilter(max_bullet_lines=90), "from 0 to 1"),
        (lambda: stages.GopherQualityFilter(stop_words="the"), "a list of strings"),
        (lambda: stages.GopherQualityFilter(stop_words=["der"]), "more than the number of stop_words"),
        (lambda: stages.GopherRepetitionFilter(max_top_ngram_chars={"two": 0.2}), "map each n"),
        (lambda: stages.C4Filter(line_endings=False), "line_endings=False"),
        (lambda: stages.FineWebFilter(max_short_lines=float("nan")), "max_short_lines=nan"),
        (lambda: stages.UnicodeRepair(normalization="nfc"), "'NFC'"),
        (lambda: stages.PhoneRedactor(region="UK").preflight(), "ISO 3166"),
        (lambda: LanguageFilter([False]), "a list of strings"),
        (lambda: LanguageFilter("English").preflight(), "use 'en'"),
        (lambda: FunctionFilter("no_such_module:f"), "no_such_module"),
        (lambda: FunctionFilter(lambda text: (yield)), "no generator"),
        (lambda: FunctionScorer(len, "text"), "would overwrite text_field"),
    ],
)
def test_bad_arguments_are_refused(build, message):
    with pytest.raises(SpecError, match=message):
        build()


@pytest.mark.parametrize(
    ("stage", "module"), [(FILTERS[5], "pycld2"), (MODIFIERS[0], "ftfy"), (MODIFIERS[2], "phonenumbers")]
)
def test_a_missing_library_names_the_extra(monkeypatch, stage, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UnsupportedError, match=f"needs {module}.*text extra"):
        stage.preflight()


@pytest.mark.slow
def test_the_rule_filters_load_no_optional_library():
    script = """
import sys, curator_exec_stages as s
for f in s.GopherQualityFilter(), s.GopherRepetitionFilter(), s.C4Filter(), s.FineWebFilter(), s.WordCountFilter(1):
    f.process(s.DocumentBatch([{"text": "some words"}]))
print(sorted(sys.modules.keys() & {"ftfy", "pycld2", "phonenumbers", "pyarrow"}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_a_function_as_filter_scorer_and_modifier():
    def has_digit(text):
        return any(map(str.isdigit, text))

    steps = [
        FunctionModifier("string:capwords"),
        FunctionFilter(has_digit, reason="no_digit"),
        FunctionScorer(lambda text: np.int64(len(text)), "length", min_score=4, max_score=6),
    ]
    rows = batch("a 1", "ab 1", "abcd 1", "abcde 1", "None")
    result = Pipeline("test", stages=steps).run([rows], backend="local")
    kept = result.outputs[0].to_pylist()
    assert kept == [{"text": "Ab 1", "length": 4}, {"text": "Abcd 1", "length": 6}]
    assert type(kept[0]["length"]) is int
    assert result.stages["capwords"].metrics == {"rows_changed": 4}
    assert result.stages["has_digit"].drops == {"no_digit": 1}
    assert result.stages["FunctionScorer"].drops == {"low_score": 1, "high_score": 1}


def test_a_scorer_without_bounds_drops_nothing_and_with_bounds_drops_nan():
    rows = batch("1.5", "nan", None)
    assert FunctionScorer(float).process(rows).column("score") == [1.5, None, None]
    assert run(FunctionScorer(float, min_score=-1), rows)[1].drops == {"no_score": 1, "no_text": 1}


def test_language_filter():
    mixed = (
        f"{ENGLISH} Tickets are sold on board, and children under twelve travel free of charge. "
        "Паром отправляется из гавани каждый час, билеты продаются на борту."
    )
    rows, stats = run(LanguageFilter(), batch(ENGLISH, GERMAN, mixed, "12 34", ENGLISH + "\x00\ud800"))
    assert [row["text"] for row in rows] == [ENGLISH, ENGLISH + "\x00\ud800"]
    assert stats.drops == {"other_language": 1, "low_score": 1, "unknown_language": 1}
    assert LanguageFilter("de").process(batch(ENGLISH, GERMAN)) == batch(GERMAN)


def test_language_labels_are_iso_codes():
    stage = LanguageFilter(None, language_field="lang", score_field="share")
    hebrew, chinese = "המעבורת יוצאת מהנמל בכל שעה", "渡輪每小時從港口出發，航程大約二十分鐘。"
    labelled = stage.process(batch(GERMAN, hebrew, chinese, "", None))
    assert labelled.column("lang") == ["de", "he", "zh", "und", None]
    assert [share and share > 0.9 for share in labelled.column("share")] == [True, True, True, 0, None]
    assert list(stage.outputs()) == ["lang", "share"]


def test_a_modifier_keeps_the_bytes_of_other_fields(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"zip": "00123", "n": 1.10, "text": "a@example.org"}\n')
    steps = [JsonlReader(tmp_path / "a.jsonl"), stages.EmailRedactor(), JsonlWriter(tmp_path / "out")]
    result = Pipeline("test", stages=steps).run(backend="local")
    [written] = (tmp_path / "out").glob("*.jsonl")
    assert written.read_text().replace(" ", "") == '{"zip":"00123","n":1.10,"text":"<EMAIL>"}\n'
    assert result.stages["EmailRedactor"].metrics == {"redactions": 1, "rows_changed": 1}


@pytest.mark.parametrize("stage", MODIFIERS, ids=kind)
def test_absent_text_stays_absent_beside_a_row_that_changes(tmp_path, stage):
    others = ['{"id": 1}', '{"id": 2, "text": null}']
    changing = '{"text": "a\\u0000 a@example.org 202-555-0143"}'
    (tmp_path / "a.jsonl").write_text("\n".join([*others, changing]))
    steps = [JsonlReader(tmp_path / "a.jsonl"), stage, JsonlWriter(tmp_path / "out")]
    result = Pipeline("test", stages=steps).run(backend="local")
    [written] = (tmp_path / "out").glob("*.jsonl")
    assert written.read_text().splitlines()[:2] == others
    assert sum(stats.metrics.get("rows_changed", 0) for stats in result.stages.values()) == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda pending, rows: FunctionFilter(lambda text: pending()).process(rows),
        lambda pending, rows: FunctionScorer(lambda text: pending()).process(rows),
        lambda pending, rows: rows.filter([pending()]),
        lambda pending, rows: rows.with_column("n", [pending()]),
    ],
)
@pytest.mark.parametrize("pending", [lambda: asyncio.sleep(0), concurrent.futures.Future, lambda: iter([])])
def test_a_result_that_has_yet_to_be_computed_is_no_verdict(use, pending):
    with pytest.raises((RuntimeError, TypeError), match="in the place of its result"):
        use(pending, batch("text"))
