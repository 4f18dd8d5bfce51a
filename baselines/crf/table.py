"""A hash table that numbers 64-bit keys in the order of their arrival.

`keys` lists them, and `slots`, whose length is a power of two, holds their numbers.
"""

import numpy as np

from baselines.crf.simd import helper, kernel
from devkit.arrays import Array

FREE = np.uint32(2**32 - 1)
SLOTS_PER_KEY = 4  # sparse, because a second probe is a mispredicted branch


def empty_slots(capacity: int) -> Array:
    return np.full(1 << (SLOTS_PER_KEY * capacity - 1).bit_length(), FREE)


@helper
def find_slot(slots: Array, keys: Array, key: np.uint64) -> np.uint64:
    """The slot that holds `key`, or the free one where it belongs."""
    mask = np.uint64(len(slots) - 1)
    half = np.uint64(32)
    slot = ((key ^ (key >> half)) * np.uint64(0x9E3779B97F4A7C15) >> half) & mask
    while slots[slot] != FREE and keys[slots[slot]] != key:
        slot = (slot + np.uint64(1)) & mask
    return slot


@kernel
def number_keys(arrivals: Array, numbers: Array, slots: Array, keys: Array, count: int) -> int:
    """Add `arrivals` to a table of `count` keys, write their `numbers` and return the new count."""
    for index in range(len(arrivals)):
        key = arrivals[index]
        slot = find_slot(slots, keys, key)
        if slots[slot] == FREE:
            slots[slot] = count
            keys[count] = key
            count += 1
        numbers[index] = slots[slot]
    return count


@kernel
def link_neighbours(slots: Array, keys: Array, step: np.uint64, neighbours: Array) -> None:
    """Write the numbers of each key plus and minus `step` into (keys, 2), where they exist."""
    for number in range(len(keys)):
        ahead = slots[find_slot(slots, keys, keys[number] + step)]
        if ahead != FREE:
            neighbours[number, 0] = ahead
            neighbours[ahead, 1] = number


class KeyTable:
    """A table that grows as keys arrive."""

    def __init__(self) -> None:
        self.slots = empty_slots(1)
        self._keys = np.empty(0, np.uint64)
        self._count = 0

    @property
    def keys(self) -> Array:
        return self._keys[: self._count]

    def add(self, arrivals: Array, numbers: Array) -> None:
        """Write the number of each of `arrivals` (uint64) into `numbers` (uint32)."""
        if self._count + len(arrivals) > len(self._keys):
            self._grow(self._count + len(arrivals))
        self._count = number_keys(arrivals, numbers, self.slots, self._keys, self._count)

    def _grow(self, capacity: int) -> None:
        known = self.keys
        self.slots = empty_slots(capacity)
        self._keys = np.empty(len(self.slots) // SLOTS_PER_KEY, np.uint64)
        number_keys(known, np.empty(len(known), np.uint32), self.slots, self._keys, 0)
