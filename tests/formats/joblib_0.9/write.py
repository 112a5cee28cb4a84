"""Wrote the files beside it, with joblib 0.9.4, which keeps each array in a file of its own."""

import joblib
import numpy as np

joblib.dump({"w": np.arange(6, dtype="f4").reshape(2, 3), "n": 3}, "model.pkl")
