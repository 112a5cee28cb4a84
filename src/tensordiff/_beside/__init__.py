"""What lies beside the weights: configs and other side files, metadata and programs."""
