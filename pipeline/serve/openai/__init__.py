"""OpenAI's endpoints, for a pipeline whose input and output fit them."""

from stepline.serve.openai.queries import with_request_options
from stepline.serve.openai.routes import OpenAIRoutes

__all__ = ["OpenAIRoutes", "with_request_options"]
