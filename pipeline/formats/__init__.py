"""The files that a job reads and writes."""

from stepline.formats.results import Result, result_json, result_writer
from stepline.formats.source import Source, read_queries

__all__ = ["Result", "Source", "read_queries", "result_json", "result_writer"]
