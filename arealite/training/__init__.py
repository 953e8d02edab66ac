"""The trainer: its loop, packing, checkpoints and backends."""
