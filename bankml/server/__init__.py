"""OpenAI's and Ollama's routes, on one inference worker. Importing this needs neither FastAPI nor uvicorn."""

from bankml.server.running import DEFAULT_PORT, DEFAULT_QUEUE, Server, serve

__all__ = ["DEFAULT_PORT", "DEFAULT_QUEUE", "Server", "serve"]
