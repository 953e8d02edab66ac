"""Asynchronous reinforcement learning for language models."""
