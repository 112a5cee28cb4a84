"""--align: pairs two runs by content and order, whatever their names, axes and token layouts.

1. `values` lists each side's tensors, and `line_up` gives both the same tokens.
2. `proposal` offers a partner for each value of the reference, from samples.
3. The caller judges those pairs, and `settle` says which stand and where the port went wrong.
4. `pairs` turns either result into the pairs of a plan.
"""
