"""The metrics that describe volumes and the installation, and the check of who may read them."""
