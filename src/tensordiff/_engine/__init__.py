"""Plans the work of a command and runs it on threads or a cluster."""
