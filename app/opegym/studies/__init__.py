"""Seeded experiments with known answers. One runner serves them all."""

#: By its name, where each study is and what it measures.
STUDIES = {
    "trust": ("trust:STUDY", "how often a supported result is wrong"),
    "ranking": ("ranking:STUDY", "how often compare is right"),
    "adaptive": ("learners:ADAPTIVE", "error on adaptive and shadow logs"),
    "fixed-loggers": ("learners:FIXED", "predicted against measured error without adaptivity"),
    "coverage": ("learners:COVERAGE", "intervals on logs that a learner collected"),
    "thompson": ("thompson:STUDY", "stabilised weights on a contextual bandit's own log"),
    "regret": ("regret:STUDY", "the bandit learners, by observed features and log size"),
    "features": ("features:STUDY", "the doubly robust estimate when one of its models is wrong"),
    "confounding": ("hidden_state:BY_SIZE", "error against log size on the maintenance example"),
    "hidden-state": ("hidden_state:BY_PROBLEM", "error and coverage of the hidden-state methods"),
    "improvement": ("improvement:STUDY", "how good improve's policy is, and how honest its gain"),
}
