import importlib
import sys

import pytest

import ledger


@pytest.mark.parametrize("name", ["lightning", "accelerate", "transformers", "keras"])
def test_a_missing_framework_names_its_extra(name, monkeypatch):
    for module in {name, *(one for one in sys.modules if one.startswith(f"{name}."))}:
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"ledger.integrations.{name}", raising=False)
    with pytest.raises(ledger.LedgerError, match=rf"index-ledger\[{name}\]") as caught:
        importlib.import_module(f"ledger.integrations.{name}")
    assert isinstance(caught.value, ImportError)
