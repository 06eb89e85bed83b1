"""Finds the cluster and the credentials for it."""
