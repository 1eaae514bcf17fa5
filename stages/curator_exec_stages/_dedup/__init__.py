"""dedup."""

__all__: list[str] = []
