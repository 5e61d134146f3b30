"""A DDP trainer to run or to copy: `torchrun --nproc-per-node 2 -m ledger.train run_dir=runs/a`.

Start reading at `trainer.py`. It uses the public names of `ledger` alone, and `ledger.buckets` for a run at a URL.
"""
