"""Maps and calibrations as jobs: their folders, reports and pictures."""
