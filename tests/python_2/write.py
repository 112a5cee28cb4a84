"""Run by Python 2.7 with NumPy 1.16, in this folder."""

import pickle

import numpy

value = {
    "w": numpy.array([[0.5, -1.5], [200, 255]], "f4"),
    "step": numpy.int64(7),
    "name": "caf\xe9",
}
for protocol in range(3):
    with open("protocol_" + str(protocol) + ".pkl", "wb") as file:
        pickle.dump(value, file, protocol)
