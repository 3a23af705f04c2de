"""Seeded experiments with known answers. One runner serves them all."""

STUDIES = {
    "trust": "how often a supported result is wrong",
    "ranking": "how often compare is right",
    "adaptive": "error on adaptive and shadow logs",
    "fixed-loggers": "predicted against measured error without adaptivity",
    "coverage": "intervals on logs that a learner collected",
    "regret": "the bandit learners, by observed features and log size",
    "features": "the doubly robust estimate when one of its models is wrong",
    "confounding": "error against log size on the maintenance example",
    "hidden-state": "error and coverage of the hidden-state methods",
    "improvement": "how good improve's policy is, and how honest its gain",
}
