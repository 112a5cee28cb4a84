"""Quantizers in plain NumPy, whose every step a test can spoil. They write compressed-tensors."""

import json

import numpy as np
from helpers import config, only, save_safetensors

GROUP = 128
CALIBRATED = '[[rule]]\nmatch = "*"\ncalibrated = true'


def scales_for(weight, bits):
    return np.abs(weight.reshape(len(weight), -1, GROUP)).max(axis=2) / (2 ** (bits - 1) - 0.5)


def rounded(weight, bits=4, rounding=np.round, scales=None):
    """The codes and their scales."""
    scales, top = scales_for(weight, bits) if scales is None else scales, 2 ** (bits - 1)
    return rounding(weight / scales.repeat(GROUP, axis=1)).clip(-top, top - 1), scales


def by_gptq(weight, bits=4):
    """Each column's rounding error is made up for in the later ones, given correlated inputs."""
    generator, width, top = np.random.default_rng(5), weight.shape[1], 2 ** (bits - 1)
    inputs = generator.standard_normal((4 * width, width)) * 0.9 ** (np.arange(width) / 8)
    inputs = inputs @ np.linalg.qr(generator.standard_normal((width, width)))[0]
    hessian = inputs.T @ inputs
    hessian += 0.1 * np.diag(hessian).mean() * np.eye(width)
    upper = np.linalg.cholesky(np.linalg.inv(hessian)).T
    scales, left, codes = scales_for(weight, bits), weight.astype(np.float64), 0 * weight
    for column in range(width):
        scale = scales[:, column // GROUP]
        codes[:, column] = (left[:, column] / scale).round().clip(-top, top - 1)
        error = (left[:, column] - codes[:, column] * scale) / upper[column, column]
        left[:, column:] -= np.outer(error, upper[column, column:])
    return codes, scales


def saved(codes, scales, bits=4, folder="actual", **settings):
    tensors = {"w.weight": codes.astype(np.int8), "w.weight_scale": scales.astype(np.float32)}
    save_safetensors(tensors, f"{folder}/model.safetensors")
    weights = {"num_bits": bits, "type": "int", "strategy": "group", "group_size": GROUP}
    groups = {"group_0": {"weights": weights | settings}}
    quantization = {"quant_method": "compressed-tensors", "config_groups": groups}
    config(json.dumps({"quantization_config": quantization}), f"{folder}/config.json")
    return f"{folder}/model.safetensors"


def entry_for(source, path, **options):
    return only({"w.weight": source.astype(np.float32)}, path, dequantize=True, **options)
