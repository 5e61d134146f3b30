"""Which rank gets which samples when. Arithmetic only: no files, no process group."""
