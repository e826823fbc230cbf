"""Takes each tensor from a file once, checking its shape, since no kernel checks bounds."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from bankml.architectures.config import Config, weight_shapes
from bankml.errors import BankmlError
from bankml.gguf import ModelFile, Tensor, can_dequantise
from bankml.model.choice import Site
from bankml.model.graph import Hadamard, Norm, Projection
from bankml.model.projections import Fused, Inputs, Separate

Shape = tuple[int, ...]


class Tensors:
    """It also notes each site, in the order asked for."""

    def __init__(self, file: ModelFile, config: Config) -> None:
        self.config, self.implied, self.prefix = config, weight_shapes(config), ""
        self.unused = dict(file.tensors)
        self.sites: list[Site] = []
        self.matrices: dict[Site, Tensor] = {}

    def of_block(self, layer: int) -> "Tensors":
        """Takes from the same file, by the names that follow "blk.N."."""
        block = copy(self)
        block.implied, block.prefix = self.config.blocks[layer].tensors(self.config.width), f"blk.{layer}."
        return block

    def has(self, name: str) -> bool:
        return self.prefix + name in self.unused

    def site(self, name: str, kind: str, *shape: int, checked: Shape | None = None) -> Site:
        self.sites.append(site := Site(self.prefix + name, kind, shape, checked or shape))
        return site

    def take(self, name: str, shape: Shape | None = None) -> Tensor:
        name, shape = self.prefix + name, shape or self.implied[name]
        if (tensor := self.unused.pop(name, None)) is None:
            raise BankmlError(f"cannot run this model: the tensor {name!r} is missing")
        # GGUF does not tell a vector from a matrix of one row.
        if tensor.shape != shape and (len(shape) > 1 or tensor.shape != (1, *shape)):
            raise BankmlError(
                f"cannot run this model: {name!r} is {tensor.shape}, and the header implies {shape}"
            )
        if not can_dequantise(tensor.format.name):
            raise BankmlError(f"cannot run this model: {name!r} is of type {tensor.format.name}")
        return tensor

    def values(self, name: str, shape: Shape | None = None) -> np.ndarray:
        return self.take(name, shape).values().reshape(shape or self.implied[name])

    def optional(self, name: str, *shape: int) -> np.ndarray | None:
        return self.values(name, shape) if self.has(name) else None

    def norm(self, name: str, gain: float = 1.0) -> Norm:
        return self.norm_of(name, self.values(f"{name}.weight") * np.float32(gain))

    def norm_of(self, name: str, weight: np.ndarray) -> Norm:
        return Norm(self.site(name, "norm", len(weight)), weight)

    def projection(
        self, name: str, taken: Tensor | None = None, hadamard: Hadamard | None = None
    ) -> Projection:
        """`hadamard` is that of an earlier matrix with the same input."""
        tensor = taken or self.take(f"{name}.weight")
        stack = tensor.shape[:-2] or (1,)
        scale, bias = (
            self.optional(f"{name}.scale", *stack),
            self.optional(f"{name}.bias", *tensor.shape[:-1]),
        )
        self.optional(
            f"{name}.input_scale", *stack
        )  # for 4-bit activations, which ggml does not use on a CPU
        rotation = self.config.rotation
        is_rotated = rotation is not None and tensor.name in rotation.weights
        hadamard = (hadamard or self._hadamard(name, tensor)) if is_rotated else None
        site = self.site(
            f"{name}.weight", tensor.format.name, *tensor.shape, checked=(tensor.rows, tensor.cols)
        )
        self.matrices[site] = tensor
        return Projection(site, tensor, scale, bias, hadamard)

    def inputs(self, whole: str, kinds: Sequence[str], shares: bool = False) -> Inputs:
        """`whole` names them as one matrix. If they are apart and it `shares`, it names that op's site."""
        shapes = {kind: self.implied[f"{kind}.weight"] for kind in kinds}
        rows, first = {name: shape[-2] for name, shape in shapes.items()}, next(iter(shapes.values()))
        shape = *first[:-2], sum(rows.values()), first[-1]
        if not self.has(f"{whole}.weight"):
            site = self.site(whole, "parallel_linear", *shape) if shares and len(kinds) > 1 else None
            projections: list[Projection] = []
            for name in rows:
                earlier = next((each.hadamard for each in projections if each.hadamard), None)
                projections.append(self.projection(name, hadamard=earlier))
            return Separate(site, tuple(projections))
        fused = self.projection(whole, self.take(f"{whole}.weight", shape))
        if fused.bias is None and any(self.has(f"{part}.bias") for part in rows):
            biases = [self.values(f"{part}.bias", own[:-1]) for part, own in shapes.items()]
            fused = replace(fused, bias=np.concatenate(biases, axis=-1))
        return Fused(fused, {self.prefix + part: count for part, count in rows.items()})

    def signs(self, tensor: Tensor) -> tuple[int, np.ndarray]:
        """With the block, for the rows of a rotated tensor."""
        rotation = self.config.rotation
        assert rotation
        if tensor.cols % rotation.block or (rotation.signs and tensor.cols not in rotation.signs):
            raise BankmlError(
                f"cannot run this model: the rows of {tensor.name!r} hold {tensor.cols} weights, which its "
                f"Hadamard block of {rotation.block} must divide, and for which it must have signs"
            )
        return rotation.block, np.array(rotation.signs.get(tensor.cols, [1] * tensor.cols), np.float32)

    def _hadamard(self, name: str, tensor: Tensor) -> Hadamard:
        (block, signs), rotation, delta = self.signs(tensor), self.config.rotation, self.config.delta
        site = self.site(f"{name}.hadamard", "hadamard", tensor.cols, block)
        if rotation and rotation.grouped_values and delta and name == "ssm_out":
            return Hadamard(site, block, signs, (delta.value_heads // delta.key_heads, delta.key_heads))
        return Hadamard(site, block, signs)
