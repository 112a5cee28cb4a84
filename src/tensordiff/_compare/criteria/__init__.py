"""The ways to judge a pair of tensors. `table.py` says which one judges which pair."""
