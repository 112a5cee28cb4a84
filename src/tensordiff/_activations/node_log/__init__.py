"""llama-eval-callback's log against a recording. It shows only the corners and the sum of a node.

1. `layouts` lists the forms in which a node may hold a value of the reference.
2. `matching` pairs values and nodes by their corners, and what is unlike by its place in the graph.
3. `errors` measures each pair, and `judging` holds it against the noise so far.
"""
