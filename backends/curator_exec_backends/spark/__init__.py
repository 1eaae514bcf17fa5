"""Runs Ray inside the tasks of a Spark job. Importing this needs neither PySpark nor Ray."""

from curator_exec_backends.spark._cluster import ray_on_spark

__all__ = ["ray_on_spark"]
