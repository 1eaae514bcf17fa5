import pytest

from curator_exec.testing import ClusterConformance, Conformance
from curator_exec_backends.multiprocess import MultiprocessBackend


class TestLocal(Conformance):
    @pytest.fixture
    def backend(self):
        return "local"


@pytest.mark.slow
class TestMultiprocess(Conformance):
    @pytest.fixture
    def backend(self):
        return MultiprocessBackend(num_cpus=4)

    # The cases for a cluster that need only one machine.
    test_each_kind_of_death_is_survived = ClusterConformance.test_each_kind_of_death_is_survived
    test_a_poison_task_is_named = ClusterConformance.test_a_poison_task_is_named_and_its_neighbours_are_not
    test_a_poison_task_fails_the_run = ClusterConformance.test_a_poison_task_fails_the_run_by_default
    test_poison_among_others = ClusterConformance.test_a_poison_task_is_found_among_concurrent_calls
    test_a_pool_grows_and_shrinks = ClusterConformance.test_a_pool_grows_and_shrinks_within_its_bounds


class TestEngines(Conformance, ClusterConformance):
    @pytest.fixture
    def backend(self, engine):
        return engine
