"""Two trees of `.npy` files: statistics of each difference, and the counts."""

from pathlib import Path

import numpy as np
from common import run, scratch_folder

generator = np.random.default_rng(0)
with scratch_folder():
    for step in range(2):
        hidden, loss = generator.standard_normal((4, 32)), generator.random(())
        for side, noise in (("reference", 0), ("port", 1e-3 * step)):
            Path(side, f"step{step}").mkdir(parents=True)
            np.save(f"{side}/step{step}/hidden.npy", hidden + generator.normal(0, noise, (4, 32)))
            np.save(f"{side}/step{step}/loss.npy", loss)
    np.save("port/step1/extra.npy", np.arange(3))
    run("tensordiff compare reference port --all", expect=1)
