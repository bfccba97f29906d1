"""One op interface (`ops`) and its back ends: `reference` in plain torch, `cpu` in Numba, `cuda` in Triton."""
