from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],  # a case comes from one seed, which does not shrink
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
