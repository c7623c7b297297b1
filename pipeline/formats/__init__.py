"""The files that a job reads and writes."""

from stepline.formats.files import InputFile, read_queries, result_writer
from stepline.formats.results import Result, result_json

__all__ = ["InputFile", "Result", "read_queries", "result_json", "result_writer"]
