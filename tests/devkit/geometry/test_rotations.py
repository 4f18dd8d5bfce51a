"""The hand-written quaternion functions against SciPy."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from devkit.geometry.transform import slerp, to_quaternions, to_rotations

RNG = np.random.default_rng(0)
# The half turns and the identity each take another branch of `to_quaternions`.
QUATERNIONS = np.vstack([np.eye(4), RNG.normal(size=(200, 4))])
ROTATIONS = Rotation.from_quat(QUATERNIONS)


def test_quaternions_become_scipys_matrices():
    assert_allclose(to_rotations(QUATERNIONS), ROTATIONS.as_matrix(), atol=1e-12)


def test_matrices_become_scipys_quaternions_up_to_their_sign():
    ours, theirs = to_quaternions(ROTATIONS.as_matrix()), ROTATIONS.as_quat()
    assert_allclose(ours * np.sign((ours * theirs).sum(axis=1))[:, None], theirs, atol=1e-12)


def test_slerp_follows_scipys_shortest_arc():
    turns, share = Rotation.random(len(ROTATIONS), rng=RNG).as_rotvec(), RNG.random(len(ROTATIONS))
    turns[0], turns[1], share[2:4] = 0, 1e-9, (0, 1)
    ends, expected = (ROTATIONS * Rotation.from_rotvec(t) for t in (turns, share[:, None] * turns))
    found = slerp(ROTATIONS.as_matrix(), ends.as_matrix(), share)
    assert_allclose(found, expected.as_matrix(), atol=1e-9)
