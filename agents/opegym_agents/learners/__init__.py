"""Loggers that learn, and the policies that they leave behind."""
