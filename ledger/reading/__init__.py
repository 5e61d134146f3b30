"""Questions about a run. Nothing here imports torch or writes into a run."""
