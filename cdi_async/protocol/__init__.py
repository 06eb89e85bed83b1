"""What a controller and a worker pod say to each other. Workers import it, so it must not import `runtime`."""
