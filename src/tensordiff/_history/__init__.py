"""How the tensors of a training run move, and which moves are anomalies."""
