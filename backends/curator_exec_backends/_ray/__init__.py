"""What the three Ray backends share. Only `backend`, `environment` and `translate` import without Ray."""
