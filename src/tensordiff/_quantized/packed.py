"""Codes of a few bits that are packed into the words of each row."""

from __future__ import annotations

import math

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.strides import in_c_order
from tensordiff._tensor.tensor import Tensor
from tensordiff._tensor.views import BoxedTensor

# Column j of eight is the field with this number.
AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
HIGH_FIRST = (1, 0)
SIGNED_4_BITS = np.array([*range(8), *range(-8, 0)], np.float32)  # two's complement, by code
OTHER_ORDERS = {
    "the two halves of each byte swapped": HIGH_FIRST,
    "the fields of each word in reverse order": (7, 6, 5, 4, 3, 2, 1, 0),
    "the fields of each word in AWQ's order": AWQ_ORDER,
    "the fields of each word in the inverse of AWQ's order": (0, 2, 4, 6, 1, 3, 5, 7),
    "the fields of each word in plain order": (0,),
}


class Unpacked(BoxedTensor):
    """Each row of `words` is a stream of bits, lowest first, and gives `columns` unsigned codes."""

    def __init__(self, words: Tensor, bits: int, columns: int, order: Shape = (0,)) -> None:
        word_bits = words.element_type.storage.itemsize * 8
        if len(words.shape) != 2 or not 1 <= bits <= 8:
            raise FormatError(f"{bits}-bit codes in shape {list(words.shape)} are not known")
        if words.shape[1] != -(-columns * bits // word_bits):
            raise FormatError(f"{words.shape[1]} words do not hold {columns} codes of {bits} bits")
        super().__init__((words.shape[0], columns), "uint8")
        self.seek_cost, self.scattered = words.seek_cost, words.scattered
        self.words, self.bits, self.order = words, bits, order
        # The fewest codes that fill whole words, and whole runs of the order.
        self._run = math.lcm(
            word_bits // math.gcd(word_bits, bits), len(order), 8 if 8 % bits else 1
        )
        self._words_in_a_run = self._run * bits // word_bits

    def read_box(self, first: Shape, extents: Shape) -> Array:
        start, stop = first[1] // self._run, -(-(first[1] + extents[1]) // self._run)
        wanted = (stop - start) * self._words_in_a_run
        count = min(wanted, self.words.shape[1] - start * self._words_in_a_run)
        box = self.words.read_box((first[0], start * self._words_in_a_run), (extents[0], count))
        words = box if count == wanted else np.pad(box, ((0, 0), (0, wanted - count)))
        codes = fields_of(in_c_order(words).view(np.uint8), self.bits)
        if len(self.order) > 1:
            codes = reordered(codes, self.order)
        skip = first[1] - start * self._run
        return codes.reshape(extents[0], -1)[:, skip : skip + extents[1]]


def fields_of(octets: Array, bits: int) -> Array:
    if bits == 8:
        return octets
    if bits == 4:
        wide = octets.astype("<u2")
        return ((wide | wide << 4) & 0x0F0F).view(np.uint8)
    # Eight codes take `bits` bytes.
    runs = np.zeros((-(-len(octets) // bits), 8), np.uint8)
    runs[:, :bits] = np.pad(octets, (0, -len(octets) % bits)).reshape(-1, bits)
    shifts = np.arange(8, dtype=np.uint64) * bits
    codes = (runs.view("<u8") >> shifts).astype(np.uint8) & (2**bits - 1)
    return codes.reshape(-1)[: len(octets) * 8 // bits]


def reordered(codes: Array, order: Shape) -> Array:
    runs = codes.reshape(-1, len(order))
    result = np.empty_like(runs)
    for place, field in enumerate(order):
        result[:, place] = runs[:, field]
    return result.reshape(-1)
