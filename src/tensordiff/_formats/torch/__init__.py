"""The files and folders that torch writes."""
