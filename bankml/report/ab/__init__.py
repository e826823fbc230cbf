"""Two builds of ggml against each other, as tables, a picture and a page."""
