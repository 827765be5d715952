"""Data loading that resumes exactly."""

from hpcjobs.data.loader import shards

__all__ = ["shards"]
