"""Bus signals written by hand, and clouds compared with the synthetic truth."""

import numpy as np

SCENE, START = "20180810_150607", 1_533_906_414_000_000
DEGREES, SPEED, TURN_RATE = "Unit_DegreOfArc", "Unit_KiloMeterPerHour", "Unit_DegreOfArcPerSecon"


def ms(milliseconds):
    return START + np.round(np.multiply(milliseconds, 1000)).astype(np.int64)


def signal(unit, milliseconds, values):
    pairs = zip(ms(milliseconds).tolist(), np.asarray(values).tolist(), strict=True)
    return {"unit": unit, "values": [list(pair) for pair in pairs]}


def true_returns(truth, start_us, end_us):
    times = truth.returns.time_us
    return np.flatnonzero((start_us <= times) & (times < end_us))


def matched(truth, cloud, t_us):
    """Which true returns a cloud in the vehicle frame has, and how far the worst one is off."""
    found = truth.returns.find(cloud.sensor, cloud.timestamp_us)
    pose = truth.world_from_vehicle(t_us)
    errors = cloud.xyz @ pose[:3, :3].T + pose[:3, 3] - truth.returns.xyz[found]
    return np.sort(found), np.linalg.norm(errors, axis=1).max()


def assert_true_sweep(truth, drive, t_us):
    found, error = matched(truth, drive.sweep(t_us), t_us)
    np.testing.assert_array_equal(found, true_returns(truth, t_us - 50_000, t_us + 50_000))
    assert error < 0.01
