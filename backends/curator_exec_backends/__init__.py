"""The built-in backends. Each is found through the entry-point group `curator_exec.backends`."""
