"""How the tensors of a training run move, and which moves are anomalies.

finding     a run's files as families of checkpoints; with `families` and `names`
reading     one checkpoint's contents; with `roles`, `numbers`, `files` and `selection`
measuring   each tensor along a family; with `sketch`
judging     the anomalies; its rules are `nonfinite`, `damage`, `jumps` and `stalls`, over `steps`
gate        --frozen
results     the data that reports show

`limits` has every limit of the rules, with its measurement.
"""
