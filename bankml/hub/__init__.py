"""Importing models: from Hugging Face, a URL or an Ollama store."""
