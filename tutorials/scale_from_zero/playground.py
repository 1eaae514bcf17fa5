"""Run a command against an autoscaling Ray cluster on this machine, whose head has no CPUs.

The autoscaler is Ray's own; its fake provider starts each "machine" as a few local processes.
"""

import argparse
import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import yaml

NODE_TYPES = {
    "cpu": {"resources": {"CPU": 2}, "max_workers": 4},
    "inferentia": {"resources": {"CPU": 1, "neuron_cores": 2}, "max_workers": 1},
}
HEAD_ID, HEAD_TYPE = "f" * 51 + "00000", "ray.head.default"  # What the fake provider calls its head.
STORE_BYTES = 100 * 2**20
START_S = 180
HERE = Path(__file__).resolve().parent


@contextlib.contextmanager
def autoscaling_cluster(
    node_types: Mapping[str, Any] | None,
    *,
    version: int = 2,
    idle_s: float = 15,
    head_cpus: int = 0,
    env: Mapping[str, str] = os.environ,
) -> Iterator[dict[str, str]]:
    """Yields the environment in which a process finds the cluster. Without `node_types` it cannot grow."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder:
        home, address = Path(folder), f"127.0.0.1:{free_port()}"
        # Without this file in its home, Ray's head asks cloud metadata services where it runs.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        shared = {
            **env,
            "RAY_TMPDIR": folder,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback only.
        }
        shared.pop("RAY_ADDRESS", None)
        head = {**shared, "HOME": folder, "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        head["RAY_enable_autoscaler_v2"] = str(version - 1)
        head["RAY_enable_worker_prestart"] = "0"
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"]
        command += [f"--num-cpus={head_cpus}", "--num-gpus=0", f"--object-store-memory={STORE_BYTES}"]
        command += [f"--port={address.partition(':')[2]}", f"--ray-client-server-port={free_port()}"]
        command += ["--include-dashboard=false", "--dashboard-agent-listen-port=0"]
        command += ["--min-worker-port=0", "--max-worker-port=0"]
        if node_types:
            (home / "config.yaml").write_text(yaml.safe_dump(config(node_types, address, idle_s, head_cpus)))
            command.append(f"--autoscaling-config={home / 'config.yaml'}")
            head |= {"RAY_FAKE_CLUSTER": "1", "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID}
            head["PYTHONPATH"] = os.pathsep.join([str(HERE), *filter(None, [env.get("PYTHONPATH")])])
            if version == 2:
                head |= {"RAY_CLOUD_INSTANCE_ID": HEAD_ID, "RAY_NODE_TYPE_NAME": HEAD_TYPE}
        log = home / "head.log"
        with log.open("w") as output:
            process = psutil.Popen(
                command, env=head, cwd=folder, stdout=output, stderr=output, start_new_session=True
            )
        try:
            deadline = time.monotonic() + START_S
            while "Ray runtime started" not in log.read_text():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the head did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield {**shared, "RAY_ADDRESS": address}
        finally:
            end(process)


def config(node_types: Mapping[str, Any], address: str, idle_s: float, head_cpus: int) -> dict[str, Any]:
    """A complete autoscaler config."""
    types = {HEAD_TYPE: {"resources": {"CPU": head_cpus}, "max_workers": 0}, **node_types}
    lists = ["cluster_synced_files", "initialization_commands", "setup_commands"]
    lists += [f"{kind}_{step}_commands" for kind in ("head", "worker") for step in ("setup", "start_ray")]
    return {
        "cluster_name": "playground",
        "max_workers": sum(entry["max_workers"] for entry in types.values()),
        "upscaling_speed": 10,
        "idle_timeout_minutes": idle_s / 60,
        "provider": {
            "type": "external",
            "module": "provider.Provider",
            "gcs_address": address,
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": HEAD_TYPE,
        "available_node_types": {
            name: {
                **entry,
                "resources": {**entry["resources"], "object_store_memory": STORE_BYTES},
                "min_workers": 0,
                "node_config": {},
            }
            for name, entry in types.items()
        },
        **{key: {} for key in ("auth", "docker", "file_mounts")},
        **{key: [] for key in lists},
    }


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def end(process: psutil.Popen) -> None:
    """Kill the head and what it started, and nothing else: `ray stop` would end every Ray on the machine."""
    family = [process]
    with contextlib.suppress(psutil.NoSuchProcess):
        family += process.children(recursive=True)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, 9)  # Its own group, with any node that was started just now.
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--version", type=int, choices=(1, 2), default=2, help="of Ray's autoscaler")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if not args.command:
        parser.error("give a command, as in: playground.py python main.py")
    with autoscaling_cluster(NODE_TYPES, version=args.version) as env:
        return subprocess.run(args.command, env=env, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
