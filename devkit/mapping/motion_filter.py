"""A Kalman filter that predicts each pose from the bus, and learns the bus's errors from ICP.

Its state has eight numbers: the pose's error against the map, as a motion in the vehicle frame,
then the wheel scale and the gyro's bias.
"""

import numpy as np

from devkit.arrays import Floats
from devkit.mapping.icp import as_matrix, as_motion
from devkit.mapping.registration import Fit

_YAW, _FORWARD, _SCALE, _BIAS = 2, 3, 6, 7
_INITIAL_STD = np.array([0, 0, 0, 0, 0, 0, 0.05, 0.005])
# The standard deviations that a step adds. The bus gives no roll, pitch or height.
_STD_PER_SECOND = np.array([0.1, 0.1, 0.002, 0.01, 0.01, 0.3, 0, 1.5e-3])
_STD_PER_METRE = np.array([0, 0, 0, 0.01, 0.005, 0, 2.5e-4, 0])
_STD_PER_RADIAN = np.array([0, 0, 0.02, 0, 0.5, 0, 0, 0])
_KNOWN_STD = 0.002, 0.001  # of the wheel scale and the bias
_SCALE_DOUBT = 5  # an earlier filter is too sure, since its map was built with a wrong scale
# The wheels are doubted only once the map has fixed the way ahead for so long. A few sweeps can be
# misled by moving cars, and a wrong scale would last through a whole tunnel.
_LEAST_FIXED_METRES, _LEAST_FIXED_SWEEPS = 3.0, 5
# For the same reason, a scale that was never this certain fades while the way ahead is free.
_CONFIRMED_STD, _FORGETTING = 0.007, 0.1
# Until it is checked, the wheels' error adds up, but only since the map's latest points.
_MAP_AGE_METRES = 4.0


class MotionFilter:
    """Follows the vehicle from a (4, 4) `world_from_vehicle`."""

    def __init__(self, pose: Floats, earlier: "MotionFilter | None" = None) -> None:
        """Start with the wheel scale and the bias that an `earlier` filter has learnt."""
        self.pose, self._covariance = pose, np.diag(_INITIAL_STD**2)
        self._bus_errors, self._scale_confirmed = np.array([1.0, 0.0]), False
        if earlier:
            self._bus_errors[:] = earlier._bus_errors
            self._scale_confirmed = earlier._scale_confirmed
            learnt = np.sqrt(earlier._covariance.diagonal()[6:]) * (_SCALE_DOUBT, 1)
            self._covariance[6:, 6:] = np.diag(np.minimum(learnt, _INITIAL_STD[6:]) ** 2)
        self._fixed_sweeps = 0
        self._fixed_metres = self._unchecked_metres = self._forward_correction = 0.0

    @property
    def wheel_scale(self) -> float:
        """True metres for each metre of the bus."""
        return float(self._bus_errors[0])

    @property
    def pose_covariance(self) -> Floats:
        """(6, 6) of a motion in the vehicle frame."""
        return self._covariance[:6, :6]

    @property
    def knows_bus_errors(self) -> bool:
        return bool((self._covariance.diagonal()[6:] < np.square(_KNOWN_STD)).all())

    def predict(self, bus_step: Floats, seconds: float) -> None:
        """Move on by the (4, 4) step that the bus gives, corrected for its errors."""
        shift, turn = bus_step[:3, 3], abs(as_motion(bus_step)[_YAW])
        metres = float(np.linalg.norm(shift))
        moving_seconds = seconds * (metres > 1e-6)  # the bus's poses do not turn during a stop
        scale, bias = self._bus_errors
        step = bus_step @ as_matrix(np.eye(6)[_YAW] * -bias * moving_seconds)
        step[:3, 3] = scale * shift
        back, transition = step[:3, :3].T, np.eye(8)
        transition[:3, :3] = transition[3:6, 3:6] = back
        transition[3:6, :3] = back @ np.cross(step[:3, 3], np.eye(3))
        transition[_YAW, _BIAS] = -moving_seconds
        noise = _STD_PER_SECOND * seconds + _STD_PER_METRE * metres + _STD_PER_RADIAN * turn
        if self._fixed_metres > _LEAST_FIXED_METRES and self._fixed_sweeps >= _LEAST_FIXED_SWEEPS:
            transition[3:6, _SCALE] = back @ shift
            transition[_FORWARD, _SCALE] += self._unchecked_metres
            self._unchecked_metres = 0.0
            noise[_FORWARD] += abs(self._forward_correction)  # slipping wheels tend to go on so
        else:
            self._unchecked_metres = min(self._unchecked_metres + metres, _MAP_AGE_METRES)
        self._covariance = transition @ self._covariance @ transition.T + np.diag(noise**2)
        self.pose, self._fixed_metres = self.pose @ step, self._fixed_metres + metres

    def correct(self, fit: Fit) -> None:
        """Take the pose of a registration that started from `pose` and `pose_covariance`."""
        # The map grows from this pose, so in a free direction the pose has no error against it.
        kept, information = np.eye(8), np.zeros((8, 8))
        kept[:6, :6], information[:6, :6] = fit.fixed, fit.information
        covariance = kept @ self._covariance @ kept.T
        self._fixed_sweeps += 1
        if fit.fixed[_FORWARD, _FORWARD] < 0.9:  # then the sweep says nothing about the wheels
            self._fixed_metres, self._fixed_sweeps = 0.0, 0
            if not self._scale_confirmed:
                self._bus_errors[0] += _FORGETTING * (1 - self.wheel_scale)
            others = np.arange(8) != _SCALE
            covariance[_SCALE, others] = covariance[others, _SCALE] = 0
        gain = covariance[6:, :6] @ np.linalg.pinv(covariance[:6, :6], rtol=1e-10)
        correction = as_motion(np.linalg.inv(self.pose) @ fit.pose)
        self._bus_errors += gain @ correction
        self._covariance = np.linalg.solve(np.eye(8) + covariance @ information, covariance)
        self._scale_confirmed |= bool(self._covariance[_SCALE, _SCALE] < _CONFIRMED_STD**2)
        self.pose, self._forward_correction = fit.pose, correction[_FORWARD]
