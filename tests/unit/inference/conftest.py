import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from curator_exec_stages import ChatStage, TextEmbeddingStage


@pytest.fixture(scope="session")
def model_folder():
    try:
        return TextEmbeddingStage()._model.file("onnx/model.onnx").parents[1]
    except FileNotFoundError:
        pytest.skip("the embedding model is not in the cache: run .ci/fetch_models.py")


class ChatServer(ThreadingHTTPServer):
    """An OpenAI-compatible server. `answer(prompt, times_seen)` gives a reply's text, or `reply`'s keywords."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.answer = lambda prompt, times_seen: prompt.upper()
        self.handling = threading.local()

    @property
    def body(self):
        """In `answer`: the whole request."""
        return self.handling.body

    def stage(self, prompt="{text}", **options):
        return ChatStage(prompt, **{"model": "m", "base_url": self.url, **options})

    @property
    def prompts(self):
        return [request.prompt for request in self.requests]

    def handle_error(self, request, client_address):
        """Tests kill clients on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        prompt, key = body["messages"][-1]["content"], self.headers["authorization"]
        self.server.handling.body = body
        times_seen = self.server.prompts.count(prompt)
        self.server.requests.append(
            SimpleNamespace(prompt=prompt, body=body, key=key, path=self.path, at=time.monotonic())
        )
        answer = self.server.answer(prompt, times_seen)
        self.reply(**answer if isinstance(answer, dict) else {"content": answer})

    def reply(
        self,
        content=None,
        finish_reason="stop",
        status=200,
        error=None,
        headers=(),
        raw=None,
        prompt_tokens=7,
        **message,
    ):
        if status is None:
            self.close_connection = True
            return
        choice = {
            "message": {"role": "assistant", "content": content, **message},
            "finish_reason": finish_reason,
        }
        completion = {"choices": [choice], "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": 2}}
        data = (
            raw or json.dumps(completion if status == 200 else {"error": error or {"message": "no"}}).encode()
        )
        self.send_response(status)
        for name, value in {
            "content-type": "application/json",
            "content-length": len(data),
            **dict(headers),
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setattr("curator_exec_stages._inference.chat_session._FIRST_WAIT_S", 0.001)
    with ChatServer() as started:
        threading.Thread(target=started.serve_forever, args=(0.01,), daemon=True).start()
        yield started
        started.shutdown()
