"""Estimators, checks and intervals. They see a log and never a simulator."""
