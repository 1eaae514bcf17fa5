"""Download JSONL, Parquet, CSV, WARC or WET files and write their documents as JSONL.

Run it again after a failure: it fetches only what is missing.
"""

import argparse
import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

from curator_exec import CuratorError, Pipeline, StageError
from curator_exec_stages import JsonlWriter, UrlListSource

DATA_FILES = ("*.jsonl*", "*.parquet", "*.csv*", "*.tsv*", "*.warc", "*.warc.gz", "*.wet", "*.wet.gz")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path, help="a text file of URLs, or a folder to serve on this machine")
    parser.add_argument("output", type=Path, help="gets files/ (the downloads) and documents/ (JSONL)")
    parser.add_argument("--backend", help="by default auto; `curator-exec backends` lists the others")
    parser.add_argument("--per-node", type=int, default=2, help="the most downloads at once on a node")
    parser.add_argument("--port", type=int, default=8642, help="the port on which a folder is served")
    args = parser.parse_args()
    if args.output.resolve().is_relative_to(args.input.resolve()):
        parser.error("choose an output folder outside the input, or a rerun would read its own files")

    with served(args.input, args.port) if args.input.is_dir() else contextlib.nullcontext(args.input) as urls:
        source = UrlListSource(args.output / "files", urls=urls).with_(
            {
                "download": {"num_workers_per_node": args.per_node, "on_error": "skip"},
                "read_records": {"on_error": "skip"},
            }
        )
        result = Pipeline("download", [source, JsonlWriter(args.output / "documents")]).run(
            backend=args.backend
        )

    for failure in result.failures:
        print(failure.error)
    files = result.stages["download"].metrics
    print(
        f"{files.get('files_downloaded', 0):.0f} files downloaded, "
        f"{files.get('files_already_present', 0):.0f} already present, {len(result.failures)} failed; "
        f"{result.stages['read_records'].rows_out} documents"
    )
    return 1 if result.failures else 0


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass


@contextlib.contextmanager
def served(folder: Path, port: int) -> Iterator[list[str]]:
    """The URLs of a folder's data files, for a rehearsal without a network."""
    paths = sorted({path for pattern in DATA_FILES for path in folder.rglob(pattern) if path.is_file()})
    paths = [path.relative_to(folder) for path in paths if not path.name.startswith(".")]
    if not paths:
        sys.exit(f"{folder} has no file named like {', '.join(DATA_FILES)}")
    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), functools.partial(QuietHandler, directory=folder))
    except OSError as error:
        sys.exit(f"cannot serve on port {port} ({error.strerror}): choose another with --port")
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield [f"http://127.0.0.1:{server.server_port}/{quote(path.as_posix())}" for path in paths]
        finally:
            server.shutdown()


if __name__ == "__main__":
    try:
        sys.exit(main())
    except CuratorError as error:
        sys.exit(error.summary if isinstance(error, StageError) else str(error))
