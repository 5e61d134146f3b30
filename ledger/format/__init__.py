"""The files of a run, shared by the writer and the reader. `docs/format.md` specifies them."""
