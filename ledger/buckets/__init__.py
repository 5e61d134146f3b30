"""Reaching object storage: its URLs, a client, and a process for the client to live in. It knows nothing of runs."""
