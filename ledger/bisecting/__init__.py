"""`ledger.bisect`: running a stretch of training again, with other samples in the place of suspects."""
