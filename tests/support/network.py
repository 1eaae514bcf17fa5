"""Hosts on one Linux machine, each with its own name, address, processes and disk.

They are plugged into a switch that has no other link, so nothing that they send can leave. Like machines that were
started from one image, they all see this machine's files. The exception is `Network.home`: each has its own.
"""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

RAY_PORTS = ("6379-6381", "10002-19999")  # The head, a node's two managers, and its workers.


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true in {seconds} s"
        time.sleep(0.1)
    return found


class Namespaces:
    """A process that keeps namespaces alive. Everything in them ends with it, and it ends with the tests."""

    def __init__(self, *kinds):
        self._flags = [f"--{kind}" for kind in ("net", "mount", *kinds)]
        self._keeper = subprocess.Popen(
            [
                "unshare",
                *self._flags,
                "--pid",
                "--mount-proc",
                "--kill-child",
                "bash",
                "-c",
                "echo; cat; true",
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._keeper.stdout.readline(), "unshare failed"
        self.pid = int(Path(f"/proc/{self._keeper.pid}/task/{self._keeper.pid}/children").read_text())
        self.env = dict(os.environ)

    def command(self, script):
        return ["nsenter", f"--target={self.pid}", *self._flags, "--pid", "bash", "-ec", script]

    def sh(self, script):
        """Run a script that must succeed, and return what it printed."""
        job = Job(self.command(script), self.env)
        assert job.wait() == 0, f"{script}\n{job.output}"
        return job.output

    def close(self):
        if self._keeper.poll() is None:
            self._keeper.communicate()  # This ends `cat`, and with it the first process in the namespaces.


class Job:
    """A command under way. It prints to a file, since a daemon that it starts would hold a pipe open."""

    def __init__(self, command, env):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log
        )

    @property
    def output(self):
        return os.pread(self._log.fileno(), 2**24, 0).decode(errors="replace")

    def wait(self, seconds=240):
        try:
            return self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            pytest.fail(f"it did not end in {seconds} s:\n{self.output}")

    def until(self, condition):
        """Wait for something that the command is to bring about."""
        eventually(lambda: condition() or self.process.poll() is not None, 240)
        assert condition(), self.output


class Host(Namespaces):
    """`disk` is where the tests find what this host has at `Network.home`."""

    def __init__(self, network, name, address, env):
        super().__init__("uts")
        self.name, self.address, self.disk = name, address, network.root / "disks" / name
        self._network, self.env = network, env
        self.write("ray_bootstrap_config.yaml", "{}")  # Without it, Ray's head asks which cloud it is in.
        self.sh(
            f"hostname {name}; mount --bind {self.disk} {network.home}; mount -t tmpfs shm /dev/shm; "
            f"mount --bind {network.root}/hosts /etc/hosts; mount -t tmpfs hidden {network.root}/disks"
        )
        switch = f"nsenter --target={network.switch.pid} --net"
        cable = f"{switch} ip link add name {name} up master switch type veth peer name eth0 netns {self.pid}"
        subprocess.run(cable.split(), check=True)
        self.sh(f"ip address add {address}/24 dev eth0; ip link set eth0 up; ip link set lo up")

    def write(self, name, text):
        (self.disk / name).parent.mkdir(parents=True, exist_ok=True)
        (self.disk / name).write_text(text)

    def start(self, script):
        """Start a script in the host's home."""
        return Job(self.command(f"cd; {script}"), self.env)

    def allow_only(self, ports):
        """A firewall: TCP to other hosts goes nowhere, unless it is from or to one of these ports."""
        rules = [f"{end} {port} priority 10 lookup main" for port in ports for end in ("sport", "dport")]
        self.sh("; ".join(f"ip rule add ipproto tcp {rule}" for rule in [*rules, "priority 20 blackhole"]))

    def start_ray(self, head=None, cpus=1, options=""):
        """Start a node of `head`'s cluster, or else a head."""
        role = f"--address={head.address}:6379" if head else "--head --include-dashboard=false"
        self.sh(
            f"cd; ray start {role} --node-ip-address={self.address} --num-cpus={cpus} --node-manager-port=6380 "
            f"--object-manager-port=6381 --object-store-memory={200 << 20} {options}"
        )
        return self

    def unplug(self):
        """Its processes go on, and no connection is closed."""
        self._network.switch.sh(f"ip link set dev {self.name} nomaster")

    def plug_in(self):
        self._network.switch.sh(f"ip link set dev {self.name} master switch")

    def vanish(self):
        """Like a machine that loses power."""
        self.unplug()
        self.close()


class Network:
    """All hosts see `shared`, as they would a network disk. `env` goes to those that are added from then on."""

    def __init__(self, root, exits):
        self.root, self.home, self.shared, self._exits = root, root / "home", root / "shared", exits
        for folder in (self.home, self.shared):
            folder.mkdir()
        (root / "hosts").write_text("127.0.0.1 localhost\n")
        self.switch = exits.enter_context(contextlib.closing(Namespaces()))
        self.switch.sh("ip link add name switch up type bridge")
        self._count = 0
        self.env = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
            **dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(self.home)),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def add(self, name, **env):
        self._count += 1
        address = f"198.51.100.{self._count}"  # A range that is reserved for documentation.
        with open(self.root / "hosts", "a") as hosts:
            hosts.write(f"{address} {name}\n")
        return self._exits.enter_context(contextlib.closing(Host(self, name, address, self.env | env)))


@contextlib.contextmanager
def new_network():
    """Skips the test where hosts cannot be made."""
    if sys.platform != "linux" or os.geteuid() or not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        pytest.skip("separate hosts need Linux, root, and the programs ip, unshare and nsenter")
    probe = ["unshare", "--net", "--mount", "ip", "link", "add", "type", "veth"]
    if (tried := subprocess.run(probe, capture_output=True, text=True, check=False)).returncode:
        pytest.skip(f"this machine allows no network namespaces: {tried.stderr.strip()}")
    # Ray's sockets lie below this folder, and their paths must be short.
    with tempfile.TemporaryDirectory(prefix="h", dir="/tmp") as root, contextlib.ExitStack() as exits:
        yield Network(Path(root), exits)
