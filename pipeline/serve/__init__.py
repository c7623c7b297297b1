"""The pipeline over HTTP, for queries that arrive over time."""

from stepline.serve.server import Server

__all__ = ["Server"]
