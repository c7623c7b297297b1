"""Reading and checking a job's settings."""

from stepline.config.schema import Config

__all__ = ["Config"]
