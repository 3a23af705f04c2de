"""How much faster can a linear bandit learn, given an old log that shows some of its features?"""
