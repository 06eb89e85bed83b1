"""Networking that knows nothing of Kubernetes: the HTTPS server, its limits, and proxies."""
