"""`python -m ledger` is the `ledger` command."""

from ledger.cli import run

if __name__ == "__main__":
    run()
