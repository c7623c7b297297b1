"""The files that a job reads and writes."""

from stepline.formats.results import Result, result_json
from stepline.formats.source import InputFile, read_queries
from stepline.formats.writers import result_writer

__all__ = ["InputFile", "Result", "read_queries", "result_json", "result_writer"]
