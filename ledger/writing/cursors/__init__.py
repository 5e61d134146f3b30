"""Where a loader stands: passes, peeks and states, when recording and when replaying."""
