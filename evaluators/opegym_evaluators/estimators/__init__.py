"""One file for each family of estimators. `base.py` has the protocol that they all follow."""
