"""The pipeline class, config files and the command."""
