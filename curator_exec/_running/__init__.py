"""The driver: feeds the workers, accounts for every task and keeps the checkpoint."""
