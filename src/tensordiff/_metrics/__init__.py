"""Statistics that merge chunk by chunk, and the verdicts drawn from them."""
