"""From a process's journal to rank 0's finished files, and the start-up that sets this going."""
