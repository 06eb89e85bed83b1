"""A worker pod's life: its manifest, its status, what it mounts, and what keeps it from starting."""
