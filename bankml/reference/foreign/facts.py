"""What a build says of itself."""

from dataclasses import dataclass

from bankml.reference.library import GgmlType


@dataclass(frozen=True)
class WeightType(GgmlType):
    """One that the build can multiply by."""

    activations: str  # the type that it turns its input into
    line_offset: int  # of its dot product's code, in bytes from the start of a cache line

    @property
    def layout(self) -> tuple[int, int]:
        return self.block_weights, self.block_bytes


@dataclass(frozen=True)
class Facts:
    libraries: dict[str, str]  # the sha256 of each file that runs
    version: str | None
    commit: str | None
    compiler: str | None
    flags: tuple[str, ...]
    accelerators: tuple[str, ...]  # back ends, such as BLAS, that take a prompt's matmuls from the CPU's
    types: tuple[WeightType, ...]

    @property
    def cpu_library(self) -> str:
        """With the first digits of its hash."""
        return next(f"{name} {sha[:8]}" for name, sha in self.libraries.items() if "ggml-cpu" in name)

    def type_named(self, name: str) -> WeightType | None:
        return next((kind for kind in self.types if kind.name == name), None)
