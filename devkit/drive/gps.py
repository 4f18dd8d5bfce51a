"""The GPS track of a drive, and its conversion to metres and to GeoJSON."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from devkit.arrays import Floats, Ints
from devkit.drive.bus import Bus
from devkit.errors import MissingError

_LONGEST_LEG_US = 5_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Track:
    """The GPS fixes of a drive in order of time. A2D2 records no altitude and no heading."""

    timestamps_us: Ints
    """(N,) the time of each fix, in microseconds."""
    latitude: Floats
    """(N,) latitudes in degrees north, on WGS 84."""
    longitude: Floats
    """(N,) longitudes in degrees east, on WGS 84."""

    @classmethod
    def of(cls, bus: Bus, scene: str) -> Self:
        """Read the valid fixes from a bus.

        Args:
            bus: The vehicle's signals.
            scene: The scene's name, for the error message.

        Returns:
            The track, which has at least one fix.

        Raises:
            MissingError: The bus has no valid fix.
        """
        if "latitude_degree" in bus and "longitude_degree" in bus:
            times, latitude = bus["latitude_degree"].timestamps_us, bus["latitude_degree"].values
            longitude = bus["longitude_degree"].sent_with(bus["latitude_degree"])
            fixed = np.hypot(latitude, longitude) > 0  # neither NaN nor the (0, 0) of no reception
            if fixed.any():
                return cls(times[fixed], latitude[fixed], longitude[fixed])
        signals = "latitude_degree, longitude_degree"
        raise MissingError(f"The bus of {scene} has no GPS fix ({signals}).")

    def __len__(self) -> int:
        return len(self.timestamps_us)

    def __repr__(self) -> str:
        return f"<Track of {len(self):,} fixes from {self.origin[0]:.5f}, {self.origin[1]:.5f}>"

    @property
    def origin(self) -> tuple[float, float]:
        """The latitude and longitude of the first fix, in degrees."""
        return float(self.latitude[0]), float(self.longitude[0])

    @property
    def utm_crs(self) -> str:
        """The first fix's UTM zone, such as `EPSG:32632`. The whole track is given in it."""
        latitude, longitude = self.origin
        return f"EPSG:{(32601 if latitude >= 0 else 32701) + int((longitude + 180) // 6) % 60}"

    def utm(self) -> Floats:
        """Project the fixes into the UTM zone `utm_crs`.

        Returns:
            (N, 2) easting and northing, in metres.
        """
        return self._projected(self.utm_crs)

    def east_north(self, origin: tuple[float, float] | None = None) -> Floats:
        """Project the fixes onto a local plane, by the azimuthal equidistant projection.

        Args:
            origin: The latitude and longitude of the origin in degrees. The default is the first
                fix.

        Returns:
            (N, 2) metres east and north of the origin.
        """
        latitude, longitude = origin or self.origin
        return self._projected(f"+proj=aeqd +lat_0={latitude} +lon_0={longitude} +ellps=WGS84")

    def geojson(self) -> dict[str, Any]:
        """Convert the track to GeoJSON.

        Returns:
            A feature for `json.dump`. Its line is broken wherever fixes are over 5 seconds apart.
        """
        breaks = np.flatnonzero(np.diff(self.timestamps_us) > _LONGEST_LEG_US) + 1
        legs = np.split(np.column_stack([self.longitude, self.latitude]), breaks)
        lines = [
            leg.tolist() * (2 if len(leg) == 1 else 1) for leg in legs
        ]  # a line needs 2 points
        kind, coordinates = ("MultiLineString", lines) if len(breaks) else ("LineString", lines[0])
        start, end = self.timestamps_us[[0, -1]].tolist()
        return {
            "type": "Feature",
            "geometry": {"type": kind, "coordinates": coordinates},
            "properties": {"start_us": start, "end_us": end},
        }

    def _projected(self, crs: str) -> Floats:
        from pyproj import Proj

        return np.column_stack(Proj(crs)(self.longitude.tolist(), self.latitude.tolist()))
