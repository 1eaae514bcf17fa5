"""Where workers fit, and the contract that a backend fulfils."""
