"""How ChatStage tells a row's fault from the server's."""

import asyncio
import email.utils
import random
import socket
import threading
import time

import pytest

from curator_exec import Pipeline, StageError
from curator_exec_stages import ChatStage, DocumentBatch, JsonlReader
from curator_exec_stages._base.retry_after import retry_after_s
from curator_exec_stages._inference.concurrency import AdaptiveLimit

KEY = "sk-very-secret"
NUMBERS = list(map(str, range(100)))


def run(stage, texts, **options):
    result = Pipeline("p", [stage]).run(
        [DocumentBatch({"text": t} for t in texts)], backend="local", **options
    )
    return result.outputs[0].column("response"), result


@pytest.mark.parametrize(
    "fault",
    [
        {"status": 429},
        {"status": 500},
        {"status": None},
        {"raw": b"\n\n"},
        {"raw": b'{"error": "busy"}'},
        {"content": "b?", "finish_reason": "abort"},
    ],
)
def test_a_passing_fault_repeats_that_request_alone(server, fault):
    server.answer = lambda prompt, seen: fault if prompt == "b" and seen < 2 else prompt
    replies, result = run(server.stage(), "abc")
    assert replies == ["a", "b", "c"]
    assert sorted(server.prompts) == list("abbbc")
    assert result.stages["ChatStage"].retries == 2


def test_retry_after_is_honoured(server):
    server.answer = lambda prompt, seen: (
        prompt if seen else {"status": 429, "headers": {"Retry-After": "0.2"}}
    )
    run(server.stage(), "a")
    assert server.requests[1].at - server.requests[0].at >= 0.2
    date = email.utils.formatdate(time.time() + 100, usegmt=True)
    assert retry_after_s({"retry-after": date}) == pytest.approx(100, abs=10)
    assert retry_after_s({"retry-after": "soon"}) is None


@pytest.mark.parametrize(
    ("answer", "shown", "requests"),
    [
        ({"status": 500}, "answered 500: no (it answers other requests, but not this one in 3 tries)", 3),
        ({"raw": b"<html>"}, "did not answer with a chat completion: '<html>'", 3),
        ({"status": 400, "error": {"message": "too long"}}, "answered 400: too long", 1),
        ({"status": 403, "error": {"message": "flagged"}}, "answered 403: flagged", 1),
        ({"status": 429, "error": {"message": "Request too large for m"}}, "Request too large", 1),
        ({"raw": b'{"error": {"code": 400, "message": "bad"}}'}, "answered with an error: bad", 1),
    ],
)
def test_a_row_that_the_server_cannot_answer_fails_alone(server, tmp_path, answer, shown, requests):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n{"text": "c"}\n')
    server.answer = lambda prompt, seen: answer if prompt == "b" else prompt
    stages = [JsonlReader(tmp_path), server.stage(server_retries=2).with_(on_error="skip")]
    result = Pipeline("p", stages).run(backend="local")
    assert result.outputs[0].column("response") == ["a", "c"]
    (failure,) = result.failures
    assert failure.input == f"{tmp_path}/a.jsonl, line 2"
    assert shown in failure.error
    assert server.prompts.count("b") == requests


@pytest.mark.parametrize(
    "answer",
    [
        {"status": 401, "error": {"message": f"wrong key {KEY}, sorry"}},
        {"status": 404, "error": {"message": "no such model, sorry"}},
        {"status": 400, "error": {"message": "sorry", "code": "model_not_found"}},
        {"status": 429, "error": {"message": "sorry", "code": "insufficient_quota"}},
        {"status": 429, "error": {"message": "sorry"}, "headers": {"Retry-After": "86400"}},
    ],
)
def test_what_no_row_can_survive_stops_the_run_at_once(server, answer, monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.answer = lambda prompt, seen: answer
    stage = server.stage(cache_dir=tmp_path / "cache", api_key_env="OPENAI_API_KEY").with_(
        on_error="skip", retries=3, concurrency=2
    )
    with pytest.raises(StageError, match="sorry") as caught:
        run(stage, "abcdefgh", checkpoint_dir=tmp_path / "checkpoint", report=tmp_path / "report.json")
    assert len(server.requests) <= 2
    assert server.requests[0].key == f"Bearer {KEY}"
    assert KEY not in str(caught.value) + "".join(capfd.readouterr())
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_a_server_that_is_not_there_stops_the_run():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        stage = ChatStage(
            "{text}", model="m", base_url=f"http://127.0.0.1:{closed.getsockname()[1]}/v1", server_retries=0
        )
        with pytest.raises(StageError, match=r"127\.0\.0\.1:\d+/v1 cannot be reached"):
            run(stage.with_(on_error="skip"), "ab")


@pytest.mark.parametrize(
    ("status", "shown"),
    [
        (503, "no row has got through"),
        (429, "no row has got through"),
        (400, "refuses a short, harmless prompt too"),
        (403, "refuses a short, harmless prompt too"),
    ],
)
def test_a_server_that_fails_for_good_stops_the_run(server, status, shown):
    server.answer = lambda prompt, seen: prompt if prompt in NUMBERS[:5] else {"status": status}
    stage = server.stage(server_retries=1, server_wait_s=0.05).with_(on_error="skip", concurrency=4)
    with pytest.raises(StageError, match=shown):
        run(stage, NUMBERS)
    assert len(set(server.prompts)) < 30


def test_a_server_that_answers_only_the_probe_stops_the_run(server):
    server.answer = lambda prompt, seen: {"status": 500} if prompt in NUMBERS else "{}"
    with pytest.raises(StageError, match="answers a short prompt, but failed 33 rows in turn"):
        run(server.stage(server_retries=0).with_(on_error="skip", concurrency=1), NUMBERS)


def test_timeout_s_fails_a_slow_row_but_not_the_rows_of_a_silent_server(server):
    over = threading.Event()
    stage = server.stage(server_wait_s=0).with_(on_error="skip", timeout_s=0.05)
    server.answer = lambda prompt, seen: over.wait(60)
    try:
        with pytest.raises(StageError, match=r"gave no reply in .*no row has got through"):
            run(stage, NUMBERS)
        server.answer = lambda prompt, seen: over.wait(60) if prompt == "b" else prompt
        replies, result = run(server.stage().with_(on_error="skip", timeout_s=1), "abc")
    finally:
        over.set()
    assert replies == ["a", "c"]
    assert "gave no reply in" in result.failures[0].error


def test_requests_that_fail_only_together_lower_the_concurrency(server):
    def answer(prompt, seen):
        with lock:
            running.append(own := {"crowded": False})
            for request in running:
                request["crowded"] |= len(running) > 2
        time.sleep(0.005)
        with lock:
            running[:] = [request for request in running if request is not own]
        return {"status": 500} if own["crowded"] else prompt

    server.answer, running, lock = answer, [], threading.Lock()
    assert run(server.stage(), NUMBERS)[0] == NUMBERS
    assert len(server.requests) < 300


@pytest.mark.parametrize("seed", range(4))
def test_through_outages_exactly_the_bad_rows_fail(server, seed):
    chance = random.Random(seed)
    bad = {text: chance.choice([400, 403, 500, None]) for text in chance.sample(NUMBERS[:40], 4)}
    start, status = chance.randrange(40), chance.choice([503, None])

    def answer(prompt, seen):
        if len(server.requests) > start and sum(p not in NUMBERS for p in server.prompts) < 4:
            return {"status": status}  # It is down until it has been probed a few times.
        return {"status": bad[prompt]} if prompt in bad else prompt

    server.answer = answer
    stage = server.stage(server_retries=2).with_(on_error="skip", concurrency=chance.choice([1, 4, 16]))
    assert run(stage, NUMBERS[:40])[0] == [text for text in NUMBERS[:40] if text not in bad]


def test_the_limit_halves_when_requests_fail_together_and_recovers():
    async def widths(outcomes):
        limit, found = AdaptiveLimit(), []
        for outcome in outcomes:
            asking = [asyncio.ensure_future(limit.acquire()) for _ in range(16)]
            await asyncio.sleep(0)
            flights = [one.result() for one in asking if not one.cancel()]
            for flight in flights:
                limit.failed(flight) if outcome == "x" else limit.succeeded(flight)
                limit.release()
            found.append(len(flights))
        return found

    assert asyncio.run(widths(".xx......")) == [16, 16, 8, 4, 4, 6, 6, 9, 14]
    assert asyncio.run(widths("xxxxx.")) == [16, 8, 4, 2, 1, 16]  # One that fails alone shows another cause.
