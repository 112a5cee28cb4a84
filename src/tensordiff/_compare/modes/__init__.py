"""The kinds of comparison. One is chosen once, and supplies the plan, the limits and the blame."""
