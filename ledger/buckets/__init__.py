"""Reaching object storage: its URLs, and a client with a part for each kind of store. It knows nothing of runs."""
