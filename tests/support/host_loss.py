"""A job that notes which hosts work on it, and the loss of one of them."""

import json
import time

JOB = """
import pathlib, socket, sys, time
from curator_exec import Pipeline, stage
from curator_exec_stages import JsonlReader, JsonlWriter

folder, backend, is_at_the_end = pathlib.Path(sys.argv[1]), sys.argv[2], sys.argv[3] == "end"

@stage
def hold(batch):
    host = socket.gethostname()
    (folder / f"{host}.busy").touch()
    awaited = "worker.busy" if is_at_the_end and host == "spot" else "go"
    while not (folder / awaited).exists():
        time.sleep(0.1)
    return batch

stages = [JsonlReader(folder / "raw"), hold, JsonlWriter(folder / "clean")]
result = Pipeline("loss", stages).run(backend=backend, address="auto", grace_s=25)
(folder / "ended").write_text(repr(result.notes))
"""


def write_rows(folder, files):
    folder.mkdir(parents=True)
    for number in range(files):
        (folder / f"{number:03}.jsonl").write_text(json.dumps({"n": number}) + "\n")


def numbers_in(folder):
    return sorted(
        json.loads(line)["n"] for file in folder.glob("*.jsonl") for line in file.read_text().splitlines()
    )


def lose_a_host(network, head, backend, moment):
    """A host joins beside "worker", and vanishes: in a "call", or at the "end", when it has only to tear down."""
    folder, spot = network.shared / "loss", network.add("spot").start_ray(head)
    write_rows(folder / "raw", 8)
    head.write("loss.py", JOB)
    job = head.start(f"python loss.py {folder} {backend} {moment}")
    job.until(lambda: len(list(folder.glob("*.busy"))) == 2)
    time.sleep(3 if moment == "end" else 0)
    spot.vanish()
    (folder / "go").touch()
    lost_at = time.monotonic()

    assert job.wait() == 0, job.output
    print(f"{backend}, {moment}: the job ended {time.monotonic() - lost_at:.0f} s after the loss")
    assert numbers_in(folder / "clean") == list(range(8))
    assert "scheduled by" not in (folder / "ended").read_text()
