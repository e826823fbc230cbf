// (1 + 2^-12)^2 - (1 + 2^-11) is 2^-24 if fma rounds once, and zero if it rounds the product first.
@group(0) @binding(0) var<storage, read> operands: array<f32>;
@group(0) @binding(1) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(1)
fn main() {
    out[0] = fma(operands[0], operands[1], operands[2]);
}
