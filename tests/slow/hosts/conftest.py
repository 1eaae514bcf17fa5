"""Tests on hosts that share no address and no disk. scripts/test-hosts also runs the files named long_*.py."""

import pytest
from network import new_network


@pytest.fixture
def network():
    with new_network() as made:
        yield made


@pytest.fixture
def head(network):
    """A head without CPUs, as on Kubernetes."""
    return network.add("head").start_ray(cpus=0)


@pytest.fixture
def worker(network, head):
    return network.add("worker").start_ray(head)
