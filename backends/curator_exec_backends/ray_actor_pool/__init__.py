"""Runs each step on a pool of plain Ray actors, under the core's scheduler."""

from curator_exec_backends._ray.backend import RayBackend


class RayActorPoolBackend(RayBackend):
    """The backend "ray_actor_pool"."""

    name = "ray_actor_pool"
