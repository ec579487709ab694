//! Matrix products.

use fastrand::Rng;
use milane_kernels::{
    Aligned, FloatsMut, Matrix, MatrixMut, Pool,
    matmul::{
        self, Activation, Epilogue, Format, Lhs, Panels, Patches, Precision, Product, Residual,
        Rhs, WeightLayout,
    },
};

use crate::support::{Stored, assert_close, at_every_isa, random, round_to_bf16};

/// A matrix with a random type, orientation and stride, and NaN between its lines.
struct Operand {
    stored: Stored,
    shape: (usize, usize),
    stride: usize,
    transposed: bool,
}

impl Operand {
    fn new(rng: &mut Rng, shape: (usize, usize), transposed: bool) -> Self {
        let (lines, len) = if transposed {
            (shape.1, shape.0)
        } else {
            shape
        };
        let stride = len + rng.usize(..3);
        let mut values = random(rng, lines * stride);
        (0..values.len())
            .filter(|i| i % stride >= len)
            .for_each(|i| values[i] = f32::NAN);
        Self {
            stored: Stored::any(rng, values),
            shape,
            stride,
            transposed,
        }
    }

    fn matrix(&self) -> Matrix<'_> {
        let (values, (rows, columns)) = (self.stored.floats(), self.shape);
        match self.transposed {
            true => Matrix::strided(values, columns, rows, self.stride).transposed(),
            false => Matrix::strided(values, rows, columns, self.stride),
        }
    }

    /// The values row by row, as a product sees them.
    fn dense(&self, rounded: bool) -> Vec<f32> {
        let (rows, columns) = self.shape;
        let at = |i, j| {
            if self.transposed {
                j * self.stride + i
            } else {
                i * self.stride + j
            }
        };
        let values =
            (0..rows * columns).map(|i| self.stored.floats().get(at(i / columns, i % columns)));
        values
            .map(|x| if rounded { round_to_bf16(x) } else { x })
            .collect()
    }
}

pub fn naive(a: &[f32], b: &[f32], (m, k, n): (usize, usize, usize)) -> Vec<f64> {
    let dot = |i, j| {
        (0..k)
            .map(|l| f64::from(a[i * k + l]) * f64::from(b[l * n + j]))
            .sum()
    };
    (0..m * n).map(|i| dot(i / n, i % n)).collect()
}

fn tolerance(k: usize) -> f64 {
    1e-6 * (k + 2) as f64 / 4.0
}

fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Identity => x,
        Activation::Clamp { min, max } => x.clamp(min.into(), max.into()),
        Activation::HardSwish => x * (x + 3.0).clamp(0.0, 6.0) / 6.0,
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Gelu => {
            // The normal distribution's integral, as a series.
            let z = x.clamp(-7.0, 7.0);
            let terms = (1..200).scan(z, |term, i| {
                Some(std::mem::replace(
                    term,
                    *term * z * z / f64::from(2 * i + 1),
                ))
            });
            x * (0.5 + terms.sum::<f64>() * (-z * z / 2.0).exp() / std::f64::consts::TAU.sqrt())
        }
    }
}

fn check_random_product(pool: &Pool, rng: &mut Rng, (m, k, n): (usize, usize, usize)) {
    let precision = if rng.bool() {
        Precision::Bf16
    } else {
        Precision::F32
    };
    let [transpose_a, transpose_b, prepacked, plain] = [(); 4].map(|()| rng.bool());
    let (a, b) = (
        Operand::new(rng, (m, k), transpose_a),
        Operand::new(rng, (k, n), transpose_b),
    );
    let format = if prepacked && rng.u8(..3) == 0 {
        Format::Bf16
    } else {
        precision.format()
    };
    let layout = Panels::new(format, k, n);
    let mut bytes = Aligned::from_slice(&vec![0xff; layout.bytes()]);
    layout.pack(pool, b.matrix(), &mut bytes);
    let rhs: Rhs = if prepacked {
        layout.view(&bytes).into()
    } else {
        b.matrix().into()
    };

    let (bias, other, mut out) = (
        random(rng, n),
        Operand::new(rng, (m, n), false),
        Operand::new(rng, (m, n), false),
    );
    let (residual, added) = match rng.u8(..4) {
        0 => (Residual::Output, out.dense(false)),
        1 => (Residual::Matrix(other.matrix()), other.dense(false)),
        _ => {
            out.stored = Stored::any(rng, vec![f32::NAN; m * out.stride]);
            (Residual::None, vec![0.0; m * n])
        }
    };
    let activations = [
        Activation::Clamp { min: 0.0, max: 1.5 },
        Activation::Gelu,
        Activation::Silu,
        Activation::HardSwish,
    ];
    let activation = if plain {
        Activation::Identity
    } else {
        activations[rng.usize(..4)]
    };
    let epilogue = Epilogue {
        scale: if plain && m % 2 == 0 { 1.0 } else { 0.5 },
        bias: (rng.u8(..3) == 0).then_some(&bias),
        residual,
        activation,
    };
    println!("{m}×{k}×{n} {precision:?} {format:?} {transpose_a} {transpose_b} {prepacked}");
    let target = MatrixMut::strided(out.stored.floats_mut(), m, n, out.stride);
    let rank = if rng.u8(..3) == 0 {
        rng.usize(1..12)
    } else {
        0
    };
    let (narrow, wide) = (
        Operand::new(rng, (m, rank), false),
        Operand::new(rng, (rank, n), true),
    );
    let wide_layout = Panels::new(precision.format(), rank, n);
    let mut wide_bytes = Aligned::zeroed(wide_layout.bytes());
    wide_layout.pack(pool, wide.matrix(), &mut wide_bytes);
    let low_rank = (rank > 0).then(|| (narrow.matrix(), wide_layout.view(&wide_bytes)));
    Product {
        low_rank,
        ..Product::new(a.matrix(), rhs, precision).with(epilogue)
    }
    .run(pool, target);

    let rounds = precision == Precision::Bf16;
    let low_rank = naive(&narrow.dense(rounds), &wide.dense(rounds), (m, rank, n));
    let sums = naive(
        &a.dense(precision == Precision::Bf16),
        &b.dense(format == Format::Bf16),
        (m, k, n),
    );
    let mut expected = vec![f64::NAN; m * out.stride];
    for (i, sum) in sums.into_iter().enumerate() {
        let bias = epilogue.bias.map_or(0.0, |bias| bias[i % n]);
        expected[i / n * out.stride + i % n] = activate(
            activation,
            f64::from(epilogue.scale) * sum + low_rank[i] + f64::from(bias) + f64::from(added[i]),
        );
    }
    out.stored.assert_close(&expected, tolerance(k + rank));
}

#[test]
fn small_awkward_products() {
    at_every_isa(|pool, rng| {
        for _ in 0..150 {
            let shape = (rng.usize(..15), rng.usize(..70), rng.usize(..140));
            check_random_product(pool, rng, shape);
        }
    });
}

#[test]
fn products_cut_into_blocks_and_tasks() {
    let shapes = [
        (50, 130, 200),
        (7, 3300, 33),
        (400, 40, 8),
        (270, 300, 9),
        (1, 300, 1100),
        (300, 9, 230),
        (2, 6500, 70),
        (3, 200, 300),
        (130, 1300, 150),
    ];
    at_every_isa(|pool, rng| {
        for shape in shapes.repeat(4) {
            check_random_product(pool, rng, shape);
        }
    });
}

/// The last panel is narrower than the others, so a later row starts elsewhere in it.
#[test]
fn later_rows_of_a_packed_factor_multiply_as_if_packed_alone() {
    at_every_isa(|pool, rng| {
        let formats = [Format::F32, Format::Bf16, Format::Int8];
        for (n, format) in (60..132).step_by(3).zip(formats.into_iter().cycle()) {
            let (m, skipped, k) = (rng.usize(1..9), 256, 64);
            let (a, b) = (random(rng, m * k), random(rng, (skipped + k) * n));
            let [whole, alone] = [0, skipped].map(|first| {
                let depth = skipped + k - first;
                let layout = Panels::new(format, depth, n);
                let mut bytes = Aligned::zeroed(layout.bytes());
                layout.pack(pool, Matrix::new(&b[first * n..], depth, n), &mut bytes);
                let later = layout.view(&bytes).block(depth - k..depth, 0..n);
                let mut out = vec![f32::NAN; m * n];
                Product::new(Matrix::new(&a[..], m, k), later, Precision::F32)
                    .run(pool, MatrixMut::new(&mut out[..], m, n));
                out
            });
            let alone: Vec<f64> = alone.into_iter().map(f64::from).collect();
            assert_close(&whole, &alone, tolerance(k));
        }
    });
}

#[test]
fn the_bits_do_not_depend_on_the_threads() {
    let (m, k, n) = (301, 1700, 150);
    let rng = &mut Rng::with_seed(2);
    let (a, b) = (random(rng, m * k), random(rng, k * n));
    let product = Product::new(
        Matrix::new(&a[..], m, k),
        Matrix::new(&b[..], k, n),
        Precision::F32,
    );
    let [one, many] = [1, 16].map(|threads| {
        let mut out = vec![f32::NAN; m * n];
        product.run(&Pool::new(threads), MatrixMut::new(&mut out[..], m, n));
        out
    });
    assert_eq!(one, many);
}

#[test]
fn patches_are_gathered_rows() {
    at_every_isa(|pool, rng| {
        for (taps, run) in [(3, 6), (9, 5), (1, 4000), (9, 400)].repeat(4) {
            let (m, k, n) = (rng.usize(1..20), taps * run, rng.usize(1..40));
            let precision = if rng.bool() {
                Precision::Bf16
            } else {
                Precision::F32
            };
            let round = |x| {
                if precision == Precision::Bf16 {
                    round_to_bf16(x)
                } else {
                    x
                }
            };
            let (image, b) = (Stored::random(rng, 200 + run), random(rng, k * n));
            let [rows, taps] =
                [m, taps].map(|len| (0..len).map(|_| rng.u32(..=100)).collect::<Vec<_>>());
            let patches = Lhs::from(Patches::new(image.floats(), &rows, &taps, run));
            let mut out = vec![f32::NAN; m * n];
            Product::new(patches, Matrix::new(&b[..], k, n), precision)
                .run(pool, MatrixMut::new(&mut out[..], m, n));
            let at = |i: usize| (rows[i / k] + taps[i % k / run]) as usize + i % run;
            let a: Vec<_> = (0..m * k)
                .map(|i| round(image.floats().get(at(i))))
                .collect();
            let b: Vec<_> = b.into_iter().map(round).collect();
            assert_close(&out, &naive(&a, &b, (m, k, n)), tolerance(k));
        }
    });
}

#[test]
fn batches_fill_consecutive_outputs() {
    at_every_isa(|pool, rng| {
        for (count, m, k, n) in [(13, 5, 7, 3), (2, 70, 90, 100)] {
            let (a, b) = (random(rng, count * m * k), random(rng, k * n));
            let product = |i| {
                Product::new(
                    Matrix::new(&a[i * m * k..], m, k),
                    Matrix::new(&b[..], k, n),
                    Precision::F32,
                )
            };
            let mut out = vec![f32::NAN; count * m * n];
            matmul::batched(pool, count, &product, FloatsMut::F32(&mut out));
            assert_close(&out, &naive(&a, &b, (count * m, k, n)), tolerance(k));
        }
    });
}

#[test]
fn a_staged_weight_reads_back_and_serves_both_products() {
    at_every_isa(|pool, rng| {
        for (format, rows, columns) in [
            (Format::F32, 67, 33),
            (Format::Bf16, 331, 301),
            (Format::Bf16, 8, 1),
        ] {
            let weight: Vec<_> = random(rng, rows * columns)
                .into_iter()
                .map(round_to_bf16)
                .collect();
            let layout = WeightLayout::new(format, rows, columns, true);
            let mut bytes = Aligned::from_slice(&vec![0xff; layout.bytes()]);
            layout.stage(pool, Matrix::new(&weight[..], rows, columns), &mut bytes);
            let mut read = vec![f32::NAN; rows * columns];
            layout.read(pool, &bytes, FloatsMut::F32(&mut read));
            assert_eq!(read, weight);

            let (dy, mut dx) = (random(rng, 2 * rows), vec![f32::NAN; 2 * columns]);
            let product = Product::new(
                Matrix::new(&dy[..], 2, rows),
                layout.backward(&bytes).unwrap(),
                Precision::F32,
            );
            product.run(pool, MatrixMut::new(&mut dx[..], 2, columns));
            assert_close(
                &dx,
                &naive(&dy, &weight, (2, rows, columns)),
                tolerance(rows),
            );
        }
    });
}
