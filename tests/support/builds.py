"""The pinned ggml, linked again with a change planted around one of its functions."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

_DOT = "int n, float *s, size_t bs, const void *x, size_t bx, const void *y, size_t by, int nrc"
_GEMM = "int n, float *s, size_t bs, const void *x, const void *y, int nr, int nc"
_SWIGLU = "int n, float *y, const float *x, const float *g"
_Q5_K = "ggml_vec_dot_q5_K_q8_K", _DOT
_REPACKED_Q4_0 = "ggml_gemm_q4_0_8x8_q8_0", _GEMM
# The function, its parameters, and a body in which REAL calls it.
CHANGES = {
    "slow": (*_Q5_K, "for (int i = 0; i < 6; i++) REAL;"),
    "last bit": (*_Q5_K, "REAL; if (*s != 0) *(int *) s ^= 1;"),
    "crash": (*_Q5_K, "abort();"),
    "hang": (*_Q5_K, "pause();"),
    "repacked fault": (*_REPACKED_Q4_0, "REAL; s[nc - 1] *= 1.001f;"),
    "fault in one shape": (*_REPACKED_Q4_0, "REAL; if (n == 6144 && nc > 3) s[bs + 3] += 1;"),
    "rounded swiglu": ("ggml_vec_swiglu_f32", _SWIGLU, "REAL; for (int i = 0; i < n; i++) y[i] *= 1.00001f;"),
    "wrong swiglu": ("ggml_vec_swiglu_f32", _SWIGLU, "REAL; for (int i = 0; i < n; i += 8) y[i] = 0;"),
    # As words, a tensor has its shape from 2, and its data at 31.
    "wrong tiled attention": (
        "ggml_compute_forward_flash_attn_ext",
        "void *params, long *t",
        "REAL; for (long i = 0; t[4] >= 64 && i < t[2] * t[3] * t[4]; i += 2) ((float *) t[31])[i] *= -1;",
    ),
}


def pinned_folder():
    if "BANKML_GGML_WITHOUT_OPENMP" not in os.environ:
        pytest.skip("needs the ggml that .ci/run builds")
    return Path(os.environ["BANKML_GGML_WITHOUT_OPENMP"])


def planted(change, folder):
    shutil.copytree(pinned_folder(), folder, symlinks=True)
    if change == "copy":
        return folder
    function, parameters, body = CHANGES[change]
    names = ", ".join(each.split()[-1].lstrip("*") for each in parameters.split(","))
    (folder / "change.c").write_text(
        f"#include <stdlib.h>\n#include <unistd.h>\nvoid __real_{function}({parameters});\n"
        f"#define REAL __real_{function}({names})\nvoid __wrap_{function}({parameters}) {{ {body} }}\n"
    )
    library = (folder / "libggml-cpu.so").resolve()
    objects = (pinned_folder().parent / "out/ggml/src/CMakeFiles/ggml-cpu.dir").rglob("*.o")
    options = f"-Wl,--wrap={function},-soname,{(folder / 'libggml-cpu.so').readlink()},-rpath,$ORIGIN"
    inputs = *objects, folder / "change.c", folder / "libggml-base.so"
    subprocess.run(["cc", "-shared", "-fPIC", options, *inputs, "-lstdc++", "-lm", "-o", library], check=True)
    return folder
