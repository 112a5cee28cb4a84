"""Names and layouts that frameworks fix. They are required, and never inferred from values."""
