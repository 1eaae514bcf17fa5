"""What a stage's results depend on. Checkpoints and caches reuse work only while all of it stays equal."""
