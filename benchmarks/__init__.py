"""A regular package, or any installed `benchmarks` would hide it."""
