# llama-cpp-python forces libllama-common on in CMake's cache. Nothing loads it, and it is slow to build.
set(LLAMA_BUILD_COMMON OFF)
