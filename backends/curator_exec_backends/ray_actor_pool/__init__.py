"""Runs each step on a pool of plain Ray actors, under the core's scheduler."""

from curator_exec_backends._ray.backend import RayBackend

__all__ = ["RayActorPoolBackend"]


class RayActorPoolBackend(RayBackend):
    """The backend "ray_actor_pool", which runs each step on plain Ray actors.

    Attributes:
        num_cpus: The CPUs of the embedded cluster, which is started when there is no other. Default: all
            that this process may use.
        num_gpus: Its GPUs. Default: all that Ray detects.
        resources: Its custom resources.
        object_store_memory_gb: The size of its object store. Default: Ray's choice.
        autoscaling: Whether the cluster can grow. By default this is detected.
        spare_nodes: The nodes that an autoscaler may add, written as in a cluster file. With them, a stage that
            could never fit is refused at once.
    """

    name = "ray_actor_pool"
