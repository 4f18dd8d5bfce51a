"""Side-by-side timings. Run one from the root of the checkout: `python -m benchmarks.reading`."""
