"""How the tensors of a training run move, and which moves are anomalies.

`finding` sorts a run's files into families of checkpoints, `reading` opens one checkpoint,
`measuring` follows each tensor along a family, and `judging` and `gate` say what is wrong.
"""
