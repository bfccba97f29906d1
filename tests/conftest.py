import os

from hypothesis import HealthCheck, settings

# Triton reads this when it is imported. `make test-gpu` turns it off.
if os.environ.setdefault("TRITON_INTERPRET", "1") == "1":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# The spinning threads of the oracle would take the cores from the servers under test.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
