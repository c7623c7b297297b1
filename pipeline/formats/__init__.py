"""The files that a job reads and writes."""

from stepline.formats.inputs import InputFiles, Record, read_queries
from stepline.formats.outputs import output_format
from stepline.formats.results import Result, result_json

__all__ = ["InputFiles", "Record", "Result", "output_format", "read_queries", "result_json"]
