"""Against Ray's real autoscaler, from a head without CPUs. One cluster is up at a time."""

import pytest


class TestVersion2:
    @pytest.fixture(scope="class")
    @staticmethod
    def env(start_cluster):
        with start_cluster(version=2) as started:
            yield started

    def test_it_is_detected(self, drive, env):
        assert drive(env, "can_grow")[0] is True

    def test_labels_and_gpus_are_asked_for_beside_another_jobs_demand(self, drive, env):
        found, _ = drive(env, "labelled_gpu")
        assert found["outputs"] == ["b"]
        assert "a" not in found["zones"]
        assert found["others"] == [{"elsewhere": 1}]

    def test_its_verdict_ends_the_wait(self, drive, env):
        for refusal in drive(env, "verdict")[0].values():
            assert "The autoscaler cannot add that" in refusal["error"]
            assert refusal["demand"] == 0

    @pytest.mark.parametrize("backend", ["ray_data", "xenna"])
    def test_a_run_brings_up_nodes_uses_late_ones_and_lets_them_go(self, drive, env, backend):
        found, said = drive(env, "grows", backend)
        assert "waiting up to 300 s for the autoscaler to add nodes" in said
        assert not [note for note in found["notes"] if "scheduled by" in note]
        assert len(found["worked_on"]) >= 2
        assert len(found["prepared"]) >= 2
        assert set(found["prepared"].values()) == {"once"}
        assert set(found["per_node"].values()) == {1}
        assert found["demand"] == 0

    def test_the_tutorial_gets_a_node_with_its_custom_resource(self, env, run_script, tutorial):
        output = run_script(tutorial, "--clips", 4, "--backend", "ray_actor_pool", env=env)
        assert "scored 4 clips; their sum is 14" in output
        assert "Score: workers on each node: [2]" in output


class TestVersion1:
    @pytest.fixture(scope="class")
    @staticmethod
    def env(start_cluster):
        with start_cluster({"cpu": {"resources": {"CPU": 1}, "max_workers": 3}}, version=1) as started:
            yield started

    def test_it_is_detected(self, drive, env):
        assert drive(env, "can_grow")[0] is True

    def test_an_impossible_stage_is_refused_without_a_verdict(self, drive, env):
        found, _ = drive(env, "impossible")
        assert "spare nodes included" in found["declared"]["error"]
        assert "waited more than startup_timeout_s=0" in found["deadline"]["error"]
        assert "no node that it may use has any" in found["static"]["error"]
        assert [refusal["demand"] for refusal in found.values()] == [0, 0, 0]

    def test_an_open_pool_grows_and_lets_its_nodes_go(self, drive, env):
        found, _ = drive(env, "pool_grows_and_lets_go")
        assert found["nodes"] >= 2
        assert found["demand"] == 0

    def test_strict_spread_gets_a_node_although_the_first_has_room(self, drive, env):
        assert drive(env, "strict_spread")[0] == {"per_node": [1, 1], "nodes": 2}


@pytest.mark.parametrize("version", [1, 2])
def test_a_static_cluster_is_not_taken_for_one_that_grows(start_cluster, drive, version):
    with start_cluster(None, version=version, head_cpus=1) as env:
        assert drive(env, "can_grow")[0] is False
