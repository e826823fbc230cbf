"""Holds bankml to llama.cpp's bits: the gate's rows, and the tool that finds where two engines part."""
