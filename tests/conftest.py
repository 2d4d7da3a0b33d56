from hypothesis import HealthCheck, settings

# The same examples on every run, so that a failure is the code's doing and not luck's.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
