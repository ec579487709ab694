//! Products whose right factor is packed in 8 or 4 bits.

use fastrand::Rng;
use milane_kernels::{
    Aligned, FloatsMut, Matrix, MatrixMut, Pool,
    matmul::{Format, Panels, Precision, Product, WeightLayout},
};

use crate::{
    matmul::naive,
    support::{Stored, at_every_isa, random},
};

/// The relative error that rounding normal values to 8 bits costs, with a margin.
const BYTE_ERROR: f64 = 0.008;
const FORMATS: [(Format, f64); 2] = [(Format::Int8, BYTE_ERROR), (Format::Int4, 0.09)];

#[track_caller]
fn assert_near(got: &[f32], expected: impl IntoIterator<Item: Into<f64>>, relative: f64) {
    let (mut error, mut size) = (0.0, 0.0);
    for (&got, expected) in got.iter().zip(expected) {
        let expected: f64 = expected.into();
        error += (f64::from(got) - expected).powi(2);
        size += expected * expected;
    }
    assert!(
        error.sqrt() <= relative * size.sqrt(),
        "off by {}",
        (error / size).sqrt()
    );
}

/// `a·b` with `b[k, n]` in `format`, and the values that stand for `b`.
fn multiply(
    pool: &Pool,
    format: Format,
    a: Matrix,
    b: Matrix,
    (m, k, n): (usize, usize, usize),
) -> (Vec<f32>, Vec<f32>) {
    let layout = Panels::new(format, k, n);
    let mut bytes = Aligned::from_slice(&vec![0xff; layout.bytes()]);
    layout.pack(pool, b, &mut bytes);
    let (packed, mut out, mut columns) = (
        layout.view(&bytes),
        vec![f32::NAN; m * n],
        vec![f32::NAN; n * k],
    );
    Product::new(a, packed, Precision::F32).run(pool, MatrixMut::new(&mut out[..], m, n));
    for column in 0..n {
        packed.read_column(column, FloatsMut::F32(&mut columns[column * k..][..k]));
    }
    (out, transpose(&columns, n, k))
}

fn transpose(values: &[f32], rows: usize, columns: usize) -> Vec<f32> {
    (0..values.len())
        .map(|at| values[at % rows * columns + at / rows])
        .collect()
}

/// Random values in a random type and orientation, and the same row by row.
fn operand<'a>(
    rng: &mut Rng,
    stored: &'a Stored,
    rows: usize,
    columns: usize,
) -> (Matrix<'a>, Vec<f32>) {
    if rng.bool() {
        return (Matrix::new(stored.floats(), rows, columns), stored.to_f32());
    }
    (
        Matrix::new(stored.floats(), columns, rows).transposed(),
        transpose(&stored.to_f32(), columns, rows),
    )
}

#[test]
fn every_size_of_tile_and_block_is_within_the_rounding() {
    at_every_isa(|pool, rng| {
        let mut shapes = vec![
            (3, 0, 5),
            (50, 130, 200),
            (7, 12000, 9),
            (1, 300, 1100),
            (300, 64, 8),
        ];
        shapes.extend((0..40).map(|_| (rng.usize(1..15), rng.usize(20..200), rng.usize(30..140))));
        for ((m, k, n), (format, error)) in shapes
            .into_iter()
            .flat_map(|shape| FORMATS.map(|format| (shape, format)))
        {
            println!("{m}×{k}×{n} {format:?}");
            let stored = [m * k, k * n].map(|len| Stored::random(rng, len));
            let ((a, a_values), (b, b_values)) = (
                operand(rng, &stored[0], m, k),
                operand(rng, &stored[1], k, n),
            );
            let (out, rounded) = multiply(pool, format, a, b, (m, k, n));
            assert_near(&rounded, b_values, error);
            assert_near(
                &out,
                naive(&a_values, &rounded, (m, k, n)),
                1.25 * BYTE_ERROR,
            );
        }
    });
}

#[test]
fn a_large_activation_that_meets_small_weights_costs_little_in_four_bits() {
    at_every_isa(|pool, rng| {
        let (m, k, n) = (8, 128, 100);
        let (mut a, mut b) = (random(rng, m * k), random(rng, k * n));
        a.iter_mut().skip(70).step_by(k).for_each(|x| *x = 30.0);
        b[70 * n..71 * n].iter_mut().for_each(|x| *x /= 15.0);
        let (out, _) = multiply(
            pool,
            Format::Int4,
            Matrix::new(&a[..], m, k),
            Matrix::new(&b[..], k, n),
            (m, k, n),
        );
        assert_near(&out, naive(&a, &b, (m, k, n)), 0.1);
    });
}

#[test]
fn zeros_stay_zeros_and_nothing_hides_a_nan_or_an_infinity() {
    at_every_isa(|pool, rng| {
        let (m, k, n) = (4, 70, 3);
        let (mut a, mut b) = (random(rng, m * k), random(rng, k * n));
        a[..k].fill(0.0);
        (a[k + 5], a[2 * k + 69]) = (f32::NAN, f32::INFINITY);
        b.iter_mut().step_by(n).for_each(|x| *x = 0.0);
        b[9 * n + 2] = f32::NAN;
        for (format, _) in FORMATS {
            let (out, _) = multiply(
                pool,
                format,
                Matrix::new(&a[..], m, k),
                Matrix::new(&b[..], k, n),
                (m, k, n),
            );
            assert!(
                out[n..3 * n].iter().all(|x| !x.is_finite()) && out[3 * n + 2].is_nan(),
                "{out:?}"
            );
            assert!(
                out[..2] == [0.0; 2] && out[3 * n] == 0.0 && out[3 * n + 1].is_finite(),
                "{out:?}"
            );
        }
    });
}

#[test]
fn a_staged_weight_serves_both_products() {
    at_every_isa(|pool, rng| {
        let (rows, columns) = (331, 150);
        let (weight, dy) = (random(rng, rows * columns), random(rng, 2 * rows));
        for (format, error) in FORMATS {
            let layout = WeightLayout::new(format, rows, columns, true);
            let mut bytes = Aligned::from_slice(&vec![0xff; layout.bytes()]);
            layout.stage(pool, Matrix::new(&weight[..], rows, columns), &mut bytes);
            let (mut read, mut dx) = (vec![f32::NAN; rows * columns], vec![f32::NAN; 2 * columns]);
            layout.read(pool, &bytes, FloatsMut::F32(&mut read));
            assert_near(&read, weight.iter().copied(), error);
            Product::new(
                Matrix::new(&dy[..], 2, rows),
                layout.backward(&bytes).unwrap(),
                Precision::Bf16,
            )
            .run(pool, MatrixMut::new(&mut dx[..], 2, columns));
            assert_near(
                &dx,
                naive(&dy, &weight, (2, rows, columns)),
                error + BYTE_ERROR,
            );
        }
    });
}

#[test]
fn a_trained_weight_shares_scales_along_any_depth() {
    at_every_isa(|pool, rng| {
        for (m, k, n) in [(1, 600, 20), (37, 257, 70), (19, 7000, 9), (50, 40, 300)] {
            let (mut a, weight) = (random(rng, m * k), random(rng, n * k));
            let layout = WeightLayout::new(Format::Int8, n, k, true);
            let mut bytes = Aligned::from_slice(&vec![0xff; layout.bytes()]);
            layout.stage(pool, Matrix::new(&weight[..], n, k), &mut bytes);
            let multiply = |a: &[f32]| {
                let mut out = vec![f32::NAN; m * n];
                Product::new(Matrix::new(a, m, k), layout.forward(&bytes), Precision::F32)
                    .run(pool, MatrixMut::new(&mut out[..], m, n));
                out
            };
            let expected = naive(&a, &transpose(&weight, n, k), (m, k, n));
            assert_near(&multiply(&a), expected, 1.5 * BYTE_ERROR);
            a[3] = f32::NAN;
            let out = multiply(&a);
            assert!(out[..n].iter().all(|x| x.is_nan()) && out[n..].iter().all(|x| x.is_finite()));
        }
    });
}
