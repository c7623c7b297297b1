"""Reading and checking a job's settings."""

from stepline.config.load import load_config
from stepline.config.schema import Config

__all__ = ["Config", "load_config"]
