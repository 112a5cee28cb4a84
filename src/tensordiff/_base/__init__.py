"""What every package needs: errors, limits, keys and small phrases."""
