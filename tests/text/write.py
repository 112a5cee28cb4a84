"""Writes the files beside this script with their real writers, from seeded values.

    pip install --no-deps polygraphy sglang
    python tests/text/write.py

They were made with Polygraphy 0.53.6 and SGLang 1.0.1. SGLang's dumper is loaded alone, since the
package needs a GPU; what it imports for its server is replaced by mocks.
"""

import importlib.util
import shutil
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch

HERE = Path(__file__).parent
VALUES = np.random.default_rng(0).standard_normal((3, 2, 4)).astype(np.float32)


def polygraphy():
    from polygraphy.comparator import IterationResult, RunResults
    from polygraphy.json import save_json

    for runner, array in (("onnxrt", np.asarray), ("trt", torch.tensor)):
        name, results = f"{runner}-runner-N0-01/02/26-03:04:05", RunResults()
        outputs = [{"z": array(VALUES[at]), "a": array(VALUES[2])} for at in range(2)]
        results.append((name, [IterationResult(each, len(name), name) for each in outputs]))
        results.save(str(HERE / f"polygraphy_{runner}.json"))
    save_json([{"x": VALUES[0]}], str(HERE / "polygraphy_inputs.json"))


def sglang():
    root = Path(importlib.util.find_spec("sglang").submodule_search_locations[0])
    for name in ("srt", "srt.managers.io_struct", "srt.runtime_context", "srt.utils"):
        sys.modules[f"sglang.{name}"] = MagicMock()
    sys.modules["zmq"] = sys.modules["sglang"] = MagicMock()
    spec = importlib.util.spec_from_file_location("dumper", root / "srt/debug_utils/dumper.py")
    sys.modules["dumper"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module._plugins.clear()
    for name in ("sglang", "sglang_with_one_more"):
        shutil.rmtree(HERE / name, ignore_errors=True)
        config = module.DumperConfig(enable=True, dir=str(HERE), exp_name=name)
        dumper = module._Dumper(config=config)
        if name != "sglang":
            dumper.dump("extra", torch.ones(2))
        dumper.dump("q", torch.tensor(VALUES[0]), layer_id=0)
        dumper.dump("attn_out", torch.tensor(VALUES[1]), layer_id=0)
        dumper.step()
        dumper.dump("q", torch.tensor(VALUES[2]), layer_id=0)


if __name__ == "__main__":
    polygraphy()
    sglang()
