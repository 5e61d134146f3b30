"""What the ledger costs, beside other loaders. docs/performance.md gives the method of each figure."""
