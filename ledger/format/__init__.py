"""The files of a run: their names, their bytes, and how they are read and written.

Recording and reading both build on this package, and `docs/format.md` specifies what it writes. Start at
`directory.py` for a run as a whole, `segments.py` for where a row goes first, and `finished.py` for where it stays.
"""
