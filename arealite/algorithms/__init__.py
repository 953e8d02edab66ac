"""Advantages, losses and schedules: numbers in, numbers out."""
