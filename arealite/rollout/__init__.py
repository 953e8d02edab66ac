"""Rollout workers, which turn a ticket into a scored group."""
