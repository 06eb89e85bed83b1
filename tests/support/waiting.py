"""Tests wait on conditions."""

from cdi_async.runtime import eventually

__all__ = ["PATIENCE", "eventually"]

PATIENCE = 60  # Generous, because it is only ever used up by a failure.
