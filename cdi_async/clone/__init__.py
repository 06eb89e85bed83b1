"""Cloning: finding and authorizing a source, choosing a strategy, and carrying it out."""
