"""IQ4_NL: Q4_0's layout, with levels that lie closer together near zero."""

from dataclasses import replace

from gguf import quants

from bankml_kernels.formats.q4_0 import Q4_0

IQ4_NL = replace(Q4_0, name="IQ4_NL", type_id=20, levels=quants.IQ4_NL.kvalues)
