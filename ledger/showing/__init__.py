"""`ledger.show`: loading samples again as a step had them, and drawing them for a page."""
