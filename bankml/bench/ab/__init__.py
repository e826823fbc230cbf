"""Two builds of ggml against each other: checked first, and then timed in the same rounds."""
