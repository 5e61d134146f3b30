"""The recorded loader: it plans batches, loads them, and counts each one that the loop receives.

`docs/architecture.md` follows a batch through these modules.
"""
