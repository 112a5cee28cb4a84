"""Node dumps as a debug build of ONNX Runtime writes them, fp16 against fp32, ranked."""

from pathlib import Path

import numpy as np
import onnx
from common import run, scratch_folder

generator = np.random.default_rng(0)
weights = generator.standard_normal((3, 64, 64)) / 8
inputs = generator.standard_normal((4, 64))

with scratch_folder():
    for folder, dtype in (("fp32", np.float32), ("fp16", np.float16)):
        Path(folder).mkdir()
        hidden = inputs.astype(dtype)
        for layer, weight in enumerate(weights.astype(dtype)):
            product = hidden @ weight
            hidden = np.tanh(product)
            for node, output in (("MatMul", product), ("Tanh", hidden)):
                path = f"{folder}/layer{layer}_{node}_output_0.tensorproto"
                onnx.save_tensor(onnx.numpy_helper.from_array(output), path)
    judge = "--ignore-dtype --rtol 1e-3 --atol 5e-4"
    run(f"tensordiff compare fp32 fp16 {judge} --sort mean-rel --report tsv=nodes.tsv", expect=1)
    print("\n$ cut -f 1,2,12 nodes.tsv")
    for line in Path("nodes.tsv").read_text().splitlines():
        print(*(line.split("\t")[column] for column in (0, 1, 11)), sep="\t")
