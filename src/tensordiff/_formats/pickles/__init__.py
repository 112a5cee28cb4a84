"""Pickles, read without running them; and live objects, taken as pickle would save them."""
