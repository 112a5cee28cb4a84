"""One pass over a tensor or a pair, on threads or a cluster, and what it can measure."""
