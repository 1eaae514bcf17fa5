import pytest

from curator_exec.testing import ClusterConformance, Conformance


class TestLocal(Conformance):
    @pytest.fixture
    def backend(self):
        return "local"


class TestEngines(Conformance, ClusterConformance):
    @pytest.fixture
    def backend(self, engine):
        return engine
