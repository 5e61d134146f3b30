"""A batch's way from the sampler through the loop and the journal to rank 0's finished files."""
