"""The controllers that fill a claim as its annotations ask, and the one that reports their progress."""
