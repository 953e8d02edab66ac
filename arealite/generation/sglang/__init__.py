"""Checking, starting and keeping SGLang servers. SGLang itself is imported only by scripts run in its interpreter."""
