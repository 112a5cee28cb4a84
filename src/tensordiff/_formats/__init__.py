"""Readers that use `tensordiff.plugins` alone, and are found as any plugin is."""
