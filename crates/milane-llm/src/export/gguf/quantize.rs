//! ggml's two simplest block formats: an f16 scale, then 32 small integers.

use half::f16;

pub(super) const BLOCK: usize = 32;

fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { scale.recip() }
}

/// The largest magnitude becomes ±127.
pub(super) fn q8_0(values: &[f32]) -> Vec<u8> {
    let mut out = Vec::with_capacity(values.len() / BLOCK * (2 + BLOCK));
    for block in values.as_chunks::<BLOCK>().0 {
        let scale = block.iter().fold(0.0, |most: f32, it| most.max(it.abs())) / 127.0;
        let factor = inverse(scale);
        out.extend(f16::from_f32(scale).to_le_bytes());
        out.extend(block.map(|it| (it * factor).round() as i8 as u8));
    }
    out
}

/// The value of largest magnitude becomes -8. Byte `i` holds numbers `i` and `i + 16`, each plus 8.
pub(super) fn q4_0(values: &[f32]) -> Vec<u8> {
    let mut out = Vec::with_capacity(values.len() / BLOCK * (2 + BLOCK / 2));
    for block in values.as_chunks::<BLOCK>().0 {
        let extreme = block.iter().fold(
            0.0,
            |most: f32, &it| if it.abs() > most.abs() { it } else { most },
        );
        let scale = extreme / -8.0;
        let factor = inverse(scale);
        let nibbles = block.map(|it| ((it * factor + 8.5) as u8).min(15));
        out.extend(f16::from_f32(scale).to_le_bytes());
        out.extend((0..BLOCK / 2).map(|it| nibbles[it] | nibbles[it + BLOCK / 2] << 4));
    }
    out
}
