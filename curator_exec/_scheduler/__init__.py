"""A scheduler for engines that have none: it sizes pools, places workers and queues tasks."""
