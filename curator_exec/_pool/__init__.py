"""The parts of `curator_exec.pool`."""
