import hashlib
import json
import pickle
import threading
import time

import numpy as np
import pydantic
import pytest

from curator_exec import Pipeline, SpecError, StageError
from curator_exec_stages import ChatStage, DocumentBatch, JsonlReader
from curator_exec_stages._inference.cache import AnswerCache
from curator_exec_stages._inference.template import Template

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 5}}, "required": ["n"]}
KEY = "sk-very-secret"


def run(stage, texts, **options):
    result = Pipeline("p", [stage]).run(
        [DocumentBatch({"text": t} for t in texts)], backend="local", **options
    )
    return result.outputs[0].column("response"), result


def test_a_request_and_its_reply(server):
    stage = server.stage("Rate {{it}}: {text}", system="Be brief", max_tokens=9, extra_body={"seed": 1})
    replies, result = run(stage, ["a {text} {0} }{", None])
    assert replies == ["RATE {IT}: A {TEXT} {0} }{", None]
    (request,) = server.requests
    assert request.path == "/v1/chat/completions"
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "Rate {it}: a {text} {0} }{"},
    ]
    assert request.body == {"model": "m", "messages": messages, "max_tokens": 9, "seed": 1}
    metrics = {"requests": 1, "prompt_tokens": 7, "completion_tokens": 2, "no_prompt": 1}
    assert result.stages["ChatStage"].metrics == metrics


def test_a_function_gives_the_messages(server):
    stage = server.stage(lambda row: [{"role": "user", "content": row["text"] * 2}] if row["text"] else None)
    assert run(stage, ["a", "", "b"])[0] == ["AA", None, "BB"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{meta.url} {m[0].c}", "u x"),
        ("{m[*].c}", "x\ny"),
        ("{meta} {n:.1f} {text:.2}", '{"url":"u"} 0.2 ab'),
        ("{text}", "abc?"),
        ("{array}", json.dumps(list(range(1200)), separators=(",", ":"))),
        ("{none} {text}", None),
        ("{none.deeper}", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_template_takes_field_paths(template, expected):
    row = {"meta": {"url": "u"}, "m": [{"c": "x"}, {"c": "y"}], "n": 0.21, "text": "abc\ud800", "none": None}
    assert Template(template).render({**row, "array": np.arange(1200)}) == expected


def test_the_system_message_is_a_template_too(server):
    assert run(server.stage("Hello", system="You are {text}."), ["a pilot", None])[0] == ["HELLO", None]
    assert server.requests[0].body["messages"][0] == {"role": "system", "content": "You are a pilot."}


def test_fields_are_checked_before_anything_is_paid_for(server, tmp_path):
    def rows(stage):
        stages = [JsonlReader(tmp_path), stage.with_(on_error="skip")]
        return Pipeline("p", stages).run(backend="local").outputs[0].to_pylist()

    (tmp_path / "a.jsonl").write_text('{"text": "a", "response": "by hand"}\n')
    with pytest.raises(StageError, match=r"a\.jsonl: no row has the field 'Text'"):
        rows(server.stage("{Text}", output_field="new"))
    with pytest.raises(StageError, match="line 1: the row already has the field 'response'"):
        rows(server.stage())
    assert not server.requests
    assert rows(server.stage(overwrite=True)) == [{"text": "a", "response": "A"}]


def test_a_query_in_the_url_is_sent_and_not_shown(server):
    server.answer = lambda prompt, seen: {"status": 404}
    with pytest.raises(StageError, match="answered 404") as caught:
        run(server.stage(base_url=f"{server.url}/one/?api-version=2024-10-21&sig=hush"), "a")
    assert server.requests[0].path == "/v1/one/chat/completions?api-version=2024-10-21&sig=hush"
    assert "hush" not in str(caught.value)


def test_the_openai_key_goes_only_where_it_is_meant_to(server, monkeypatch):
    def key_sent(**options):
        run(server.stage(**options), "a")
        return server.requests[-1].key

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert key_sent() is None
    assert key_sent(api_key_env="OPENAI_API_KEY") == f"Bearer {KEY}"
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    assert key_sent() is None
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    assert key_sent() == key_sent(base_url=None) == f"Bearer {KEY}"


def test_a_key_follows_no_redirect_to_another_origin(server, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    moved = {"status": 307, "headers": {"Location": server.url.replace("127.0.0.1", "localhost")}}
    server.answer = lambda prompt, seen: prompt if seen else moved
    assert run(server.stage(api_key_env="MY_KEY"), "a")[0] == ["a"]
    assert [request.key for request in server.requests] == [f"Bearer {KEY}", None]


THINKING = {"type": "thinking", "thinking": [{"type": "text", "text": "Add."}]}


@pytest.mark.parametrize(
    "answer",
    [
        {"content": "4", "reasoning_content": "Add."},
        {"content": "4", "reasoning": "Add."},
        {"content": [THINKING, {"type": "text", "text": "4"}]},
        {"content": "<think>\nAdd.\n</think>\n\n4"},
        {"content": "Add.\n</think>\n4"},
    ],
)
def test_reasoning_has_its_own_field_and_is_cached(server, answer, tmp_path):
    server.answer = lambda prompt, seen: answer
    run(server.stage(cache_dir=tmp_path), "a")
    _, result = run(server.stage(cache_dir=tmp_path, reasoning_field="why"), "a")
    assert result.outputs[0].to_pylist() == [{"text": "a", "response": "4", "why": "Add."}]
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("answer", "shown"),
    [
        ({"content": "half", "finish_reason": "length"}, "cut off at the token limit"),
        ({"content": "half", "finish_reason": "model_length"}, "cut off at the token limit"),
        ({"content": "half", "finish_reason": None}, "no finish_reason"),
        ({"content": "half", "finish_reason": "repetition"}, "no whole reply: repetition"),
        ({"finish_reason": "content_filter"}, "no whole reply: content_filter"),
        ({"refusal": "I will not"}, "no whole reply: I will not"),
        ({"content": None}, "has no answer"),
        ({"content": "", "reasoning_content": "Hm."}, "has reasoning, but no answer"),
        ({"content": "<think>Hm."}, "has reasoning, but no answer"),
        ({"content": "4", "prompt_tokens": 2050}, "the server cut the prompt: it read 2,050 tokens"),
    ],
)
def test_only_a_whole_reply_counts_and_is_cached(server, answer, shown, tmp_path):
    server.answer = lambda prompt, seen: {"content": "whole", "prompt_tokens": 3010} if seen else answer
    stage = server.stage(cache_dir=tmp_path)
    with pytest.raises(StageError, match=shown):
        run(stage, ["word " * 3000])
    assert run(stage, ["word " * 3000])[0] == ["whole"]


def test_a_cut_reply_serves_only_a_stage_that_keeps_such(server, tmp_path):
    server.answer = lambda prompt, seen: "Yes." if seen else {"content": "Y", "finish_reason": "length"}
    for _ in range(2):
        replies, result = run(server.stage(cache_dir=tmp_path, on_truncated="keep"), "a")
        assert (replies, result.stages["ChatStage"].metrics["truncated"]) == (["Y"], 1)
    assert [run(server.stage(cache_dir=tmp_path), "a")[0] for _ in range(2)] == [["Yes."]] * 2
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    "content",
    ['<think>Is it {"n": 1}?</think> {"n": 3}', '```json\n{"n": 3}\n```', 'Here:\n```\n{"n": 3}\n```\nDone.'],
)
def test_json_may_follow_thinking_or_be_in_a_fence(server, content):
    server.answer = lambda prompt, seen: content
    assert run(server.stage(schema=SCHEMA), "a")[0] == [{"n": 3}]


CLOSED = {**SCHEMA, "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "is_strict"),
    [
        (CLOSED, True),
        (SCHEMA, False),
        ({**CLOSED, "required": []}, False),
        ({**CLOSED, "properties": {"n": {"anyOf": [{"type": "integer"}, CLOSED]}}}, True),
        ({**CLOSED, "properties": {"n": {"anyOf": [{"type": "integer"}, SCHEMA]}}}, False),
        ({**CLOSED, "properties": {"n": {"type": "integer", "not": {"const": 2}}}}, False),
    ],
)
def test_a_schema_is_sent_as_strict_if_it_qualifies(server, schema, is_strict):
    server.answer = lambda prompt, seen: '{"n": 3}'
    run(server.stage(schema=schema), "a")
    assert server.requests[0].body["response_format"]["json_schema"].get("strict", False) == is_strict


@pytest.mark.parametrize(
    ("options", "unknown"),
    [({"max_tokens": 9}, "max_tokens"), ({"n": 2}, "n"), ({"schema": CLOSED}, "strict")],
)
def test_a_feature_that_the_server_refuses_is_tried_once(server, options, unknown):
    def answer(prompt, seen):
        sent = {*server.body, *server.body.get("response_format", {}).get("json_schema", ())}
        message = "use max_completion_tokens" if unknown == "max_tokens" else "unsupported"
        return {"status": 400, "error": {"message": message}} if unknown in sent else '{"n": 3}'

    server.answer = answer
    run(server.stage(**options).with_(concurrency=1), "abc")
    assert len(server.requests) == 1 + 3 * options.get("n", 1)
    assert server.requests[-1].body.get("max_completion_tokens") == options.get("max_tokens")


def test_only_the_samples_that_a_row_lacks_are_paid_for(server, tmp_path):
    def answer(prompt, seen):
        numbers = [next(serial) for _ in range(min(server.body.get("n", 1), 3))]
        choices = [
            {"message": {"content": str(n)}, "finish_reason": "length" if n == 1 else "stop"} for n in numbers
        ]
        return {"raw": json.dumps({"choices": choices}).encode()}

    server.answer, serial = answer, iter(range(99))
    options = {"cache_dir": tmp_path, "extra_body": {"seed": 10}}
    with pytest.raises(StageError, match="cut off"):
        run(server.stage(n=3, **options), "a")
    assert run(server.stage(n=6, **options), ["a", None])[0] == [list("023456"), None]
    assert run(server.stage(n=2, **options), "a")[0] == [["0", "2"]]
    assert [(r.body.get("n"), r.body["seed"]) for r in server.requests] == [(3, 10), (4, 12), (None, 15)]


@pytest.mark.parametrize(("options", "paid"), [({"cache_dir": "cache"}, 1), ({"temperature": 0}, 1), ({}, 8)])
def test_equal_requests_in_flight_are_paid_for_once_unless_they_are_samples(
    server, options, paid, tmp_path, monkeypatch
):
    def answer(prompt, seen):
        last_was_sent.set() if prompt == "last" else last_was_sent.wait(60)
        return json.dumps({"n": -next(serial)})

    monkeypatch.chdir(tmp_path)
    server.answer, last_was_sent, serial = answer, threading.Event(), iter(range(99))
    replies, _ = run(server.stage(schema=SCHEMA, **options), [*"aaaaaaaa", "last"])
    assert server.prompts.count("a") == len({reply["n"] for reply in replies[:8]}) == paid
    assert len(set(map(id, replies))) == 9


def test_a_cache_entry_of_release_0_2_is_used_if_it_holds_an_answer(server, tmp_path):
    (tmp_path / "v1").mkdir(mode=0o700)
    for text, content in {"a": "old", "b": "", "c": "<think>Hm"}.items():
        body = {"model": "m", "messages": [{"role": "user", "content": text}], "max_tokens": 9}
        name = hashlib.sha256(json.dumps([server.url, body]).encode()).hexdigest()
        (tmp_path / "v1" / name[:2]).mkdir(exist_ok=True)
        (tmp_path / "v1" / name[:2] / name[2:]).write_bytes(pickle.dumps([content]))
    for _ in range(2):
        assert run(server.stage(cache_dir=tmp_path, max_tokens=9), "abc")[0] == ["old", "B", "C"]
    assert sorted(server.prompts) == ["b", "c"]


class Rating(pydantic.BaseModel):
    n: int = pydantic.Field(le=5)


@pytest.mark.parametrize("schema", [SCHEMA, Rating])
def test_a_schema_is_sent_and_enforced(server, schema, tmp_path):
    answers = {"a": ['{"n": 1}'], "b": ['{"n": 9}', '{"n": 2}'], "c": ["Sure!", "{}"]}
    server.answer = lambda prompt, seen: answers[prompt][seen]
    stage = server.stage(schema=schema, cache_dir=tmp_path).with_(
        retries=1, retry_backoff_s=0, on_error="skip"
    )
    replies, result = run(stage, "abc")
    assert replies == [{"n": 1}, {"n": 2}]
    assert "'n' is a required property" in result.failures[0].error
    assert (
        result.stages["ChatStage"].metrics["completion_tokens"] == 2 * 5
    )  # Failed attempts were paid for too.
    assert server.requests[0].body["response_format"]["json_schema"]["schema"]["required"] == ["n"]


def test_a_slow_cache_soon_stops_holding_up_the_other_rows(server, tmp_path, monkeypatch):
    threads, get = [], AnswerCache.get

    def slow_get(cache, request):
        threads.append(threading.get_ident())
        time.sleep(0.07)
        return get(cache, request)

    monkeypatch.setattr(AnswerCache, "get", slow_get)
    assert run(server.stage(cache_dir=tmp_path), "abcdef")[0] == list("ABCDEF")
    assert threads.count(threads[0]) <= 3 < len(threads)


def test_the_cache_is_keyed_by_the_whole_request(server, tmp_path):
    def paid(texts="ab", **options):
        before = len(server.requests)
        assert run(server.stage(cache_dir=tmp_path, **options), texts)[0] == list(texts.upper())
        return len(server.requests) - before

    assert [paid(), paid(), paid("bca"), paid(model="other"), paid(temperature=0)] == [2, 0, 1, 2, 2]
    for path in tmp_path.glob("v1/*/*"):
        path.write_bytes(b"")
    assert [paid(), paid()] == [2, 0]


def test_a_failed_run_keeps_what_it_paid_for(server, tmp_path):
    server.answer = lambda prompt, seen: {"status": 400} if prompt == "c" and not seen else prompt
    stage = server.stage(cache_dir=tmp_path).with_(concurrency=1)
    with pytest.raises(StageError, match="row 3"):
        run(stage, "abcd")
    replies, result = run(stage, "abcd")
    assert (replies, server.prompts) == (list("abcd"), list("abccd"))
    assert result.stages["ChatStage"].metrics["cache_hits"] == 2


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"prompt": 'Answer {"n": 1} for {text}'}, "Write a brace that is text twice"),
        ({"prompt": "Rate {}"}, "names no field"),
        ({"base_url": "localhost:8000"}, "base_url="),
        ({"system": 'Answer {"n": 1}'}, "system=.*Write a brace that is text twice"),
        ({"n": 0}, "n=0"),
        ({"reasoning_field": "response"}, "would overwrite output_field"),
        ({"server": "vllm serve m --port {port}"}, "server: use a list"),
        ({"server": ["vllm", "serve", "m"]}, "server: use a list"),
        ({"server": ["x", "{port}"], "base_url": "http://localhost"}, "use one of them"),
        ({"extra_body": {"stream": True}}, "extra_body="),
        ({"schema": {"type": "integr"}}, "no JSON Schema"),
        ({"api_key_env": KEY}, "not the key itself$"),
    ],
)
def test_a_bad_argument_is_named(options, shown):
    with pytest.raises(SpecError, match=shown):
        ChatStage(**{"prompt": "{text}", "model": "m", **options}).preflight()


def test_from_yaml(server, tmp_path):
    from curator_exec._cli.main import main

    (tmp_path / "in.jsonl").write_text('{"text": "a"}\n')
    server.answer = lambda prompt, seen: '{"n": 3}'
    stages = [
        {"type": "JsonlReader", "path": str(tmp_path / "in.jsonl")},
        {
            "type": "ChatStage",
            "prompt": "{text}",
            "model": "m",
            "base_url": server.url,
            "schema": SCHEMA,
            "with": {"concurrency": 4},
        },
        {"type": "MapRows", "fn": "copy:copy"},
        {"type": "JsonlWriter", "path": str(tmp_path / "out")},
    ]
    (tmp_path / "job.yaml").write_text(json.dumps({"stages": stages}))
    assert main(["run", str(tmp_path / "job.yaml"), "--backend", "local"]) == 0
    (written,) = (tmp_path / "out").glob("*.jsonl")
    assert json.loads(written.read_text()) == {"text": "a", "response": {"n": 3}}
