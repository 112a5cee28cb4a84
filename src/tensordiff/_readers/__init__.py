"""From a location to a Dump: one file a format, the registry and the folder walk."""
