"""One op interface, `ops`, and its back ends: `reference` in torch, `cpu` in Numba, `cuda` in Triton."""
