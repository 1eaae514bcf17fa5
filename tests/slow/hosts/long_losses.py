"""Hosts that vanish, or drop off the network for a while."""

import json
import time

import pytest
from host_loss import JOB, lose_a_host, numbers_in, write_rows
from network import eventually

from curator_exec._planning.registry import find_backend

LARGE = """
import pathlib, socket, sys, time
from curator_exec import Pipeline, Resources, stage

folder = pathlib.Path(sys.argv[1])

@stage(resources=Resources(cpus=0.5), num_workers_per_node=1, labels={"makes": "yes"})
def make(n):
    (folder / f"{socket.gethostname()}-{n}.made").touch()
    time.sleep(0.5)
    return bytes([n]) * 2**20

@stage(resources=Resources(cpus=0.5), num_workers=1, labels={"takes": "yes"})
def take(data):
    while not (folder / "go").exists():
        time.sleep(0.1)
    return data[0]

assert Pipeline("large", [make, take]).run(range(8), backend=sys.argv[2], address="auto").outputs == list(range(8))
"""
MAIN_JOB = """
import pathlib, socket, time
from curator_exec import Pipeline, stage
from curator_exec_stages import ExactDedup, JsonlReader, ParquetWriter, WordCountFilter

@stage
def pace(batch):
    first, folder = batch.to_pylist()[0]["n"], pathlib.Path.home().with_name("shared")
    (folder / f"{socket.gethostname()}-{first}.began").touch()
    while first >= int((folder / "limit").read_text() or 0):
        time.sleep(0.1)
    return batch

stages = [JsonlReader("s3://corpus/raw"), pace, WordCountFilter(min_words=3), ExactDedup(), ParquetWriter("s3://corpus/clean")]
result = Pipeline("main", stages).run(address="auto", checkpoint_dir="s3://corpus/state")
print("read", result.stages["pace"].rows_in, "on", result.backend)
"""
UPLOAD = """
import fsspec, json
store = fsspec.filesystem("s3")
store.call_s3("create_bucket", Bucket="corpus")
for first in range(0, 2400, 100):
    rows = [{"n": n, "text": "short" if n % 7 == 0 else f"page number {n % 2000}"} for n in range(first, first + 100)]
    store.pipe(f"corpus/raw/{first:04}.jsonl", "".join(json.dumps(row) + "\\n" for row in rows).encode())
"""
DOWNLOAD = """
import fsspec, pyarrow.parquet
store = fsspec.filesystem("s3")
files = sorted(store.glob("corpus/clean/*.parquet"))
print([n for file in files for n in pyarrow.parquet.read_table(store.open(file))["n"].to_pylist()])
"""


@pytest.fixture(params=["ray_data", "ray_actor_pool", "xenna"])
def backend(request):
    if missing := find_backend(request.param).missing():
        pytest.skip(missing)
    return request.param


@pytest.mark.parametrize("moment", ["call", "end"])
@pytest.mark.usefixtures("worker")
def test_a_host_that_vanishes_costs_only_time(backend, network, head, moment):
    lose_a_host(network, head, backend, moment)


def test_data_that_was_stored_on_a_lost_host_is_made_again(backend, network, head):
    network.add("worker").start_ray(head, options="--labels=makes=yes,takes=yes")
    spot = network.add("spot").start_ray(head, options="--labels=makes=yes")
    head.write("large.py", LARGE)
    job = head.start(f"python large.py {network.shared} {backend}")
    job.until(lambda: len(list(network.shared.glob("spot-*.made"))) >= 2)
    time.sleep(2)
    spot.vanish()
    (network.shared / "go").touch()
    lost_at = time.monotonic()
    assert job.wait() == 0, job.output
    print(f"{backend}: the job ended {time.monotonic() - lost_at:.0f} s after the loss")


def test_a_run_waits_for_its_only_worker_to_come_back(network, head, worker):
    write_rows(network.shared / "raw", 4)
    head.write("loss.py", JOB)
    job = head.start(f"python loss.py {network.shared} ray_data call")
    job.until((network.shared / "worker.busy").exists)
    worker.unplug()
    job.until(lambda: "lost the node" in job.output)
    time.sleep(17)  # Longer than a run waits for a node that Ray has given up.
    worker.plug_in()
    (network.shared / "go").touch()
    assert job.wait() == 0, job.output
    assert numbers_in(network.shared / "clean") == list(range(4))


def test_a_job_on_s3_outlives_a_worker_and_then_its_driver(network):
    store = network.add("store")
    store.start(f"python -m moto.server --host {store.address} --port 9000")
    eventually(lambda: ":9000" in store.sh("ss -ltn"))
    keys = {"endpoint_url": f"http://{store.address}:9000", "key": "dummy", "secret": "dummy-secret"}
    network.env |= {"FSSPEC_S3": json.dumps(keys), "AWS_DEFAULT_REGION": "us-east-1"}
    first, limit = network.add("first").start_ray(cpus=0), network.shared / "limit"
    worker, spot = (network.add(name).start_ray(first) for name in ("worker", "spot"))
    first.sh(f"python - <<'END'{UPLOAD}END")

    def has_begun(pattern):
        return any(network.shared.glob(f"{pattern}.began"))

    limit.write_text("400")
    first.write("main.py", MAIN_JOB)
    job = first.start("python main.py")
    job.until(lambda: has_begun("spot-*") and has_begun("*-400"))
    spot.vanish()
    limit.write_text("1600")
    job.until(lambda: has_begun("worker-1600") and "lost the node" in job.output)
    time.sleep(10)  # The checkpoint is saved every few seconds.
    first.vanish()
    worker.vanish()

    limit.write_text("2400")
    third = network.add("third").start_ray(cpus=2)
    third.write("main.py", MAIN_JOB)
    resumed = third.start("python main.py")
    assert resumed.wait(400) == 0, resumed.output
    _, rows, _, used = next(line for line in resumed.output.splitlines() if line.startswith("read ")).split()
    assert (used, 800 <= int(rows) < 2400) == ("ray_data", True), resumed.output
    expected = [n for n in range(2400) if n % 7 and (n < 2000 or (n - 2000) % 7 == 0)]
    assert json.loads(third.sh(f"python - <<'END'{DOWNLOAD}END")) == expected
