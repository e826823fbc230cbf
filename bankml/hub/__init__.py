"""Where models come from: Hugging Face, URLs, Ollama stores, conversion and synthesis."""
