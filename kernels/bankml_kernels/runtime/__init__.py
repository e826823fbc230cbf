"""CPU features, compiling and its cache, memory, the thread pool, programs and bandwidth."""
