"""Finds the disk in a tar, an OVA or a zip, in one pass from front to back."""
