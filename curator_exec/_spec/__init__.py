"""The compiler and the backend-neutral spec that it makes."""
