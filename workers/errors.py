"""How a worker says that a model cannot run."""


class ModelError(Exception):
    """The model is refused. The message gives the cause and the fix; `__cause__` keeps the user's traceback."""
