"""--auto-pair: pairs leftover keys by known layouts, inferred renames and content."""
