import subprocess
import sys

import ledger

WITHOUT_UNIX_MODULES = """
import sys, torch
sys.modules.update(resource=None, fcntl=None)
import ledger
with ledger.record(torch.utils.data.DataLoader(range(4), 2), sys.argv[1]) as loader:
    list(loader)
"""


def test_record_needs_no_module_that_only_unix_has(run):
    subprocess.run([sys.executable, "-c", WITHOUT_UNIX_MODULES, run], check=True, timeout=120)
    assert ledger.open(run).batches()["indices"].to_pylist() == [[0, 1], [2, 3]]
