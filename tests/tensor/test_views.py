import numpy as np
import torch

import tensordiff
from tensordiff._tensor import views
from tensordiff._tensor.tensor import ArrayTensor


def assert_ranges_match(tensor, array, generator):
    assert tensor.shape == array.shape
    flat = array.reshape(-1)
    for _ in range(4):
        start, stop = sorted(generator.integers(0, flat.size + 1, 2).tolist())
        np.testing.assert_array_equal(tensor.read(start, stop), flat[start:stop])


def test_any_range_of_any_saved_view():
    generator, storage = np.random.default_rng(0), torch.arange(40_000, dtype=torch.int32)
    saved = {}
    for number in range(150):
        count = generator.integers(1, 5)
        shape, strides = (
            generator.integers(1, 6, count),
            generator.choice([0, 1, 2, 5, 30, 2000], count),
        )
        saved[str(number)] = storage.as_strided(
            shape.tolist(), strides.tolist(), int(generator.integers(99))
        )
    torch.save(saved, "views.pt")
    for key, tensor in tensordiff.load("views.pt").items():
        assert_ranges_match(tensor, saved[key].numpy(), generator)


def test_chains_of_lazy_transforms():
    generator = np.random.default_rng(1)
    for _ in range(100):
        array = generator.integers(1000, size=generator.integers(2, 6, 3))
        tensor = ArrayTensor(array)
        for step in generator.integers(5, size=4):
            axis = int(generator.integers(3))
            if step == 0:
                axes = generator.permutation(3).tolist()
                tensor, array = views.permute(tensor, axes), array.transpose(axes)
            elif step == 1 and (extent := array.shape[axis]) > 1:
                tensor, array = (
                    views.narrow(tensor, axis, 1, extent),
                    array.take(range(1, extent), axis),
                )
            elif step == 2:
                tensor, array = (
                    views.concatenate([tensor, tensor], axis),
                    np.concatenate([array, array], axis),
                )
            elif step == 3:
                order = generator.permutation(array.shape[axis])
                tensor, array = views.Reordered(tensor, axis, order), array.take(order, axis)
            else:
                tensor, array = (
                    views.reshape(tensor, array.shape[::-1]),
                    array.reshape(array.shape[::-1]),
                )
        assert_ranges_match(tensor, array, generator)
