"""Scoring responses, in processes that can be killed."""
