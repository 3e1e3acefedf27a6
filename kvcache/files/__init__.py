"""Caches on disk: snapshots, saved caches and mlx-lm's files."""
