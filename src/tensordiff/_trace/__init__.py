"""--trace: the order of execution, row errors, the noise rule, and whom to blame."""
