"""Packs: HDF5 shards that read back as the samples that were written."""
