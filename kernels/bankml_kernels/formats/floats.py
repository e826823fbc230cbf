"""F32, F16 and BF16."""

from bankml_kernels.formats.record import Plain

F32 = Plain("F32", 0, 1, 4, "float32")
F16 = Plain("F16", 1, 1, 2, "float16")
BF16 = Plain("BF16", 30, 1, 2, "bfloat16")
