"""Checks on data and on models that go beyond scores."""
