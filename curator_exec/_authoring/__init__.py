"""What users subclass and call from inside a stage."""
