"""ChatStage and MapRows against a server that answers after a fixed delay. Needs the chat extra.

python benchmarks/models/waiting_calls.py [--rows 2000 --delay 0.2 --concurrency 100 --backend multiprocess]
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import re
import resource
import socket
import tempfile
import time

from curator_exec import Pipeline, stage
from curator_exec_stages import ChatStage, DocumentBatch, MapRows

CHOICE = {"message": {"role": "assistant", "content": "4"}, "finish_reason": "stop"}
BODY = json.dumps({"choices": [CHOICE], "usage": {"prompt_tokens": 9, "completion_tokens": 1}}).encode()
REPLY = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (
    len(BODY),
    BODY,
)


def serve(listener, delay):
    async def answer(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
                await asyncio.sleep(delay)
                writer.write(REPLY)

    async def forever():
        await (await asyncio.start_server(answer, sock=listener, backlog=1024)).serve_forever()

    asyncio.run(forever())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--delay", type=float, default=0.2)
    parser.add_argument("--concurrency", type=int, default=100)
    parser.add_argument("--backend", default="multiprocess")
    args = parser.parse_args()
    delay = args.delay

    async def waits(row):
        await asyncio.sleep(delay)
        return row

    def blocks(row):
        time.sleep(delay)
        return row

    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    multiprocessing.Process(target=serve, args=(listener, delay), daemon=True).start()
    options = {"model": "mock", "base_url": f"http://127.0.0.1:{listener.getsockname()[1]}/v1"}
    rows = [{"text": f"document {n} " + "word " * 200} for n in range(args.rows)]
    print(f"{args.rows} rows on one worker; the ideal is {args.rows * delay / args.concurrency:.1f} s")
    with tempfile.TemporaryDirectory() as cache:
        cached, batch = ChatStage("Rate: {text}", cache_dir=cache, **options), [DocumentBatch(rows)]
        for name, one, inputs in [
            ("ChatStage", ChatStage("Rate: {text}", **options), batch),
            ("ChatStage, filling its cache", cached, batch),
            ("ChatStage, from its cache", cached, batch),
            ("MapRows, async", MapRows(waits), batch),
            ("MapRows, threads", MapRows(blocks), batch),
            ("async stage, a task per row", stage(waits), rows),
        ]:
            pipeline = Pipeline("wait", [one.with_(concurrency=args.concurrency, num_workers=1)])
            started, cpu = time.perf_counter(), cpu_seconds()
            (stats,) = pipeline.run(inputs, backend=args.backend, progress=False).stages.values()
            assert stats.rows_out == args.rows
            seconds, cpu = time.perf_counter() - started, cpu_seconds() - cpu
            print(
                f"{name:30} {seconds:5.2f} s, {cpu:5.2f} s of CPU, {1000 * cpu / args.rows:.2f} ms of CPU a row"
            )


def cpu_seconds():
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


if __name__ == "__main__":
    main()
