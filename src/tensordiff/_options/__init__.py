"""What the user asked for, by flags, keywords or a config file."""
