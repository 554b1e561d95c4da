"""The public functions, which connect training, storage and reporting."""
