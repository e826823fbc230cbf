"""Any build of ggml, in a process of its own. `build` is this side of the line, and the rest runs there."""
