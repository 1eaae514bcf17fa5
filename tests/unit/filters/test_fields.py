"""Field paths in filters and modifiers, and the rules about missing and existing fields."""

import json
from pathlib import Path

import pyarrow as pa
import pytest

import curator_exec_stages as stages
from curator_exec import Pipeline, SpecError, StageError
from curator_exec_stages import (
    DocumentBatch,
    EmailRedactor,
    FunctionFilter,
    JsonlReader,
    JsonlWriter,
    WordCountFilter,
)


@pytest.fixture(autouse=True)
def in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()


def put(name, *rows):
    Path(f"in/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def run(*steps, **options):
    return Pipeline("t", [JsonlReader("in"), *steps, JsonlWriter("out")]).run(backend="local", **options)


def written(folder="out"):
    return "".join(path.read_text() for path in sorted(Path(folder).glob("*.jsonl")))


def chat(*contents):
    return {"messages": [{"role": "user", "content": content} for content in contents]}


@pytest.mark.parametrize("field", ["messages[*].content", "messages[].content"])
def test_each_message_is_redacted_in_place_and_the_rest_keeps_its_bytes(field):
    lines = (
        '{"n":1.10,"messages":[{"content":"a@example.org\\nb","p":1E2},{"content": "caf\\u00e9"},{"content":null},{}]}\n'
        '{"messages": [{"content": "nothing"}]}\n{"id": 3}\n'
    )
    Path("in/a.jsonl").write_text(lines)
    result = run(EmailRedactor(text_field=field))
    assert written() == lines.replace("a@example.org", "<EMAIL>")
    assert result.stages["EmailRedactor"].metrics == {"redactions": 1, "rows_changed": 1}


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist])
@pytest.mark.parametrize(
    ("build", "old", "new"),
    [
        (stages.PhoneRedactor, "202-555-0143", "<PHONE>"),
        (stages.UnicodeRepair, "cafÃ©", "café"),
        (lambda **options: stages.FunctionModifier(str.strip, **options), " a\n", "a"),
        (lambda **options: stages.C4Filter(min_sentences=1, **options), "Menu\nIt is late.", "It is late."),
    ],
)
def test_every_modifier_takes_paths(form, build, old, new):
    batch = DocumentBatch(form([chat(old, old)]))
    for field, expected in {"[*]": (new, new), "[1]": (old, new)}.items():
        assert build(text_field=f"messages{field}.content").process(batch).to_pylist() == [chat(*expected)]


def test_a_filter_reads_messages_as_one_text_and_a_scorer_writes_a_nested_field():
    put("a", {**chat("a b", "c"), "meta": {"n": 1}}, chat("a", None, "b"), chat())
    field = "messages[*].content"
    result = run(
        WordCountFilter(3, text_field=field), stages.FunctionScorer(str, "meta.all", text_field=field)
    )
    assert json.loads(written())["meta"] == {"n": 1, "all": "a b\nc"}
    assert result.stages["WordCountFilter"].drops == {"too_few_words": 1, "no_text": 1}


def test_a_message_that_is_no_text_is_an_error_or_is_passed_over():
    put("a", chat("a@example.org", [{"type": "image"}]))
    with pytest.raises(StageError, match=r"a\.jsonl, line 1.*\(list\), not text"):
        run(EmailRedactor(text_field="messages[*].content"))
    run(EmailRedactor(text_field="messages[*].content", on_non_text="missing"))
    assert json.loads(written()) == chat("<EMAIL>", [{"type": "image"}])


@pytest.mark.parametrize(
    ("field", "message"), [("page", "would overwrite text_field"), ("a[*].n", "without")]
)
def test_an_output_field_that_cannot_work_is_refused(field, message):
    with pytest.raises(SpecError, match=message):
        stages.FunctionScorer(len, field, text_field="page.body")


@pytest.mark.parametrize(
    "make",
    [
        lambda: WordCountFilter(1, text_field="page.bdy", write_dropped="dropped"),
        lambda: WordCountFilter(1, text_field="page.bdy", on_missing="keep", optional_field=True),
        lambda: EmailRedactor(text_field="page.bdy"),
    ],
)
def test_a_field_that_no_row_has_fails_the_run_and_earlier_output_stays(make):
    put("a", {"page": {"body": "a@example.org"}})
    run(EmailRedactor(text_field="page.body"))
    before = written()
    with pytest.raises(StageError, match=r"no row has the field 'page\.bdy'.*Did you mean 'page\.body'"):
        run(make())
    assert written() == before != ""


@pytest.mark.parametrize("batch_bytes", [1, 40, 1 << 20])
def test_a_file_without_the_field_is_named_and_rows_without_it_are_not(batch_bytes):
    def run_in_pieces(**options):
        steps = [JsonlReader("in", batch_bytes=batch_bytes), EmailRedactor(**options)]
        return DocumentBatch.concat(Pipeline("t", steps).run(backend="local").outputs)

    put("a", {"id": 1}, {"id": 2}, {"text": "one"}, {"id": 3})
    put("b", {"text": None})
    assert len(run_in_pieces()) == 5
    put("c", {"body": "jo@example.org"}, {"body": "two"})
    with pytest.raises(StageError, match=r"c\.jsonl: no row has the field 'text'. Rows have body"):
        run_in_pieces()
    assert len(run_in_pieces(optional_field=True)) == 7


@pytest.mark.parametrize("name", ["Text", " text"])
def test_rows_with_the_field_under_another_spelling_are_never_passed_on(name):
    with pytest.raises(ValueError, match=f"no row has the field 'text'.*Did you mean '{name}'"):
        EmailRedactor().process(DocumentBatch([{name: "jo@example.org"}]))


def test_a_resume_remembers_which_files_had_the_field():
    put("a", {"id": 1}, {"text": "one"})
    run(WordCountFilter(1, optional_field=True), checkpoint_dir="state")
    put("b", {"id": 2})
    assert run(WordCountFilter(1, optional_field=True), checkpoint_dir="state").sources_skipped == 1
    for _ in range(2):
        with pytest.raises(StageError, match="has the field 'body'"):
            run(WordCountFilter(1, text_field="body", optional_field=True), checkpoint_dir="other")


@pytest.mark.parametrize(
    ("make", "field", "new"),
    [
        (lambda **o: stages.FunctionScorer(len, **o), "score", 3),
        (lambda **o: stages.Split({"train": 1.0}, **o), "split", "train"),
    ],
)
def test_a_value_that_a_row_has_is_overwritten_only_on_request(make, field, new):
    put("a", {"text": "one", field: None}, {"text": "two", field: 0})
    with pytest.raises(StageError, match=rf"a\.jsonl, line 2: .* the field '{field}'.*overwrite=True"):
        run(make())
    run(make(overwrite=True))
    assert [json.loads(line)[field] for line in written().splitlines()] == [new, new]


@pytest.mark.parametrize("row", [{"body": "a"}, {"text": "a", "score": 1}])
def test_a_fault_of_the_fields_is_not_skipped(row):
    put("a", row)
    put("b", {"text": "b"})
    with pytest.raises(StageError, match=r"a\.jsonl.*the field"):
        run(stages.FunctionScorer(len).with_(on_error="skip"))


def test_a_stage_that_gets_no_rows_misses_no_field():
    put("a", {"text": ""})
    assert run(FunctionFilter(bool), EmailRedactor(text_field="body")).outputs == []
