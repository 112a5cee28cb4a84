"""The work of each command, from its inputs to its result."""
