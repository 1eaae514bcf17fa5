"""download."""

__all__: list[str] = []
