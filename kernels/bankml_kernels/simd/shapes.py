"""The vector types of fixed widths that the matmul kernels use."""

from bankml_kernels.simd.vector import Vec

u8x2, u8x4, u8x16, u8x32, u8x64 = (Vec("u8", lanes) for lanes in (2, 4, 16, 32, 64))
i8x16, i8x32, i8x64 = (Vec("i8", lanes) for lanes in (16, 32, 64))
u16x16, u16x32, u16x64 = (Vec("u16", lanes) for lanes in (16, 32, 64))
i16x16, i16x32, i16x64 = (Vec("i16", lanes) for lanes in (16, 32, 64))
u32x16, u32x32 = Vec("u32", 16), Vec("u32", 32)
i32x8, i32x16, i32x32 = (Vec("i32", lanes) for lanes in (8, 16, 32))
f16x1, f16x32 = Vec("f16", 1), Vec("f16", 32)
f32x1, f32x8, f32x16, f32x32 = (Vec("f32", lanes) for lanes in (1, 8, 16, 32))
