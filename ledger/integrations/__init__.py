"""One public module for each framework. Each is an extra, and none is imported until it is asked for.

An integration keeps a framework's counters and the loader in step, through the `FrameworkDriver` of
`ledger/loader/framework.py`. "The plain job" is the same job without the ledger, whose batches it has to match.
"""
