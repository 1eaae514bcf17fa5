"""A chat server for `server=`, run with a port and a file. It adds its process id and its child's to that file.

It is not healthy at first, answers with its process id, dies on the prompt "poison", and once on the prompt "die".
"""

import json
import os
import socketserver
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path

port, record = int(sys.argv[1]), Path(sys.argv[2])
is_first = not record.exists()
with record.open("a") as file:
    print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid, file=file)
health = [503]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(health.pop() if health else 200)
        self.end_headers()

    def do_POST(self):
        assert not health
        prompt = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"][-1]["content"]
        if prompt == "poison" or (prompt == "die" and is_first):
            os._exit(3)
        content = " ".join([str(os.getpid()), os.environ.get("WORKER_SAYS", ""), *sys.argv[3:]])
        self.send_response(200)
        self.end_headers()
        self.wfile.write(
            json.dumps({"choices": [{"message": {"content": content}, "finish_reason": "stop"}]}).encode()
        )


socketserver.TCPServer.request_queue_size = 64
socketserver.TCPServer(("127.0.0.1", port), Handler).serve_forever()
