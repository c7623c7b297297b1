"""The errors that users see. Each message names the cause and the way out."""


class SetupError(Exception):
    """A bad command, config, model or input file. Nothing ran; the command line exits 2."""


class PipelineError(Exception):
    """The pipeline cannot go on; the command line exits 1."""


class WrongResultsError(SetupError, PipelineError):
    """A running model has failed a check, so the results that it gave before cannot be trusted either."""


class QueryError(Exception):
    """One query failed. The others are not affected."""


class LateSetupError(SetupError, QueryError):
    """A pipeline that waited for its first query to start has refused a model. That is the query's error too."""


class Interrupted(Exception):
    """A wait was cut short by `Runtime.interrupt`."""
