"""The short set. Starting a cluster takes most of the time, so it is one test, behind a firewall."""

from host_loss import lose_a_host, write_rows
from network import RAY_PORTS

CHECKS = """
import sys, pytest, ray, steps
from curator_exec import Pipeline, StageError
from curator_exec_stages import JsonlReader, JsonlWriter

ray.init("auto")
assert Pipeline("code", [steps.Version()]).run([1], backend="ray_actor_pool").outputs == ["new new"]
with pytest.raises(StageError, match="the node worker cannot write into the driver's folder path=.*clean"):
    Pipeline("copy", [JsonlReader(sys.argv[1]), JsonlWriter("clean")]).run(backend="ray_actor_pool")
"""
STEPS = """
from curator_exec import ProcessingStage

class Version(ProcessingStage):
    def process(self, task):
        from rules import limits
        return f"{} {{limits.VERSION}}"
"""


def test_a_cluster_of_separate_hosts(network, head, worker):
    for host, version in ((head, "new"), (worker, "old")):
        host.allow_only(RAY_PORTS)
        host.write("steps.py", STEPS.format(version))
        host.write("rules/limits.py", f"VERSION = {version!r}")
    write_rows(network.shared / "raw", 2)
    head.write("checks.py", CHECKS)
    checks = head.start(f"python checks.py {network.shared}/raw")

    laptop = network.add("laptop")
    laptop.write("job.yaml", f"stages: [{{type: JsonlReader, path: {network.shared}/raw}}]")
    outside = laptop.start(f"curator-exec run job.yaml --address {head.address}:6379")
    assert outside.wait() == 1
    assert "this machine is no node of a Ray cluster" in outside.output

    assert checks.wait() == 0, checks.output
    assert not (worker.disk / "clean").exists()

    lose_a_host(network, head, "ray_data", "call")
