"""From a changed object to a call of `reconcile`."""
