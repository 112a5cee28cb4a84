"""What flags and config rules do to keys and tensors: rename, join and rearrange."""
