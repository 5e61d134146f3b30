"""Answers to questions about a run, whether it is finished, live or crashed.

A `Snapshot` finds all of the run's rows, a `History` picks those that led to one attempt, and each other module
answers one question from a `History`. `Run` is the public face. Nothing here imports torch or writes into a run.
"""
