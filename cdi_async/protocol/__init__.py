"""The messages between controllers and worker pods. Workers import this, so it must not import `runtime`."""
