//! Programs of maderix/ANE that have run on an M4, against their formulas in f32.

use std::fs;
use std::path::PathBuf;

use milane_apple::Chip::{M3, M4};
use milane_kernels::matmul::{Precision, Product};
use milane_kernels::{Matrix, MatrixMut, Pool, f16};
use milane_mil::{DType, Tensor, Text, Type, blob};

use crate::support::*;

const WIDTH: usize = 768;
const TOKENS: usize = 256;
const HEAD: usize = 64;

#[derive(Clone)]
struct Mat {
    columns: usize,
    values: Vec<f32>,
}

impl Mat {
    /// Uniform in ±`scale`, on a grid that fp16 holds exactly.
    fn random(rows: usize, columns: usize, scale: f32, seed: u64) -> Self {
        let mut bytes = vec![0; rows * columns];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        Self {
            columns,
            values: bytes
                .iter()
                .map(|&byte| f32::from(byte as i8) * scale / 128.0)
                .collect(),
        }
    }

    fn rows(&self) -> usize {
        self.values.len() / self.columns
    }

    fn matrix(&self, transposed: bool) -> Matrix<'_> {
        let matrix = Matrix::new(&self.values[..], self.rows(), self.columns);
        if transposed {
            matrix.transposed()
        } else {
            matrix
        }
    }

    fn times(&self, transpose: bool, other: &Self, transpose_other: bool) -> Self {
        let rows = if transpose { self.columns } else { self.rows() };
        let columns = if transpose_other {
            other.rows()
        } else {
            other.columns
        };
        let mut values = vec![0.0_f32; rows * columns];
        let product = Product::new(
            self.matrix(transpose),
            other.matrix(transpose_other),
            Precision::F32,
        );
        product.run(
            Pool::serial(),
            MatrixMut::new(&mut values[..], rows, columns),
        );
        Self { columns, values }
    }

    /// Each element, from its row, its column and its value.
    fn map(&self, f: impl Fn(usize, usize, f32) -> f32) -> Self {
        let values = self
            .values
            .iter()
            .enumerate()
            .map(|(i, &x)| f(i / self.columns, i % self.columns, x));
        Self {
            columns: self.columns,
            values: values.collect(),
        }
    }

    fn at(&self, row: usize, column: usize) -> f32 {
        self.values[row * self.columns + column]
    }

    /// The rows of one of the twelve heads.
    fn head(&self, head: usize) -> Self {
        let len = self.values.len() / 12;
        Self {
            columns: self.columns,
            values: self.values[head * len..][..len].into(),
        }
    }
}

fn activation(seed: u64) -> Mat {
    Mat::random(WIDTH, TOKENS, 2.0, seed)
}

fn weight(columns: usize, seed: u64) -> Mat {
    Mat::random(WIDTH, columns, 0.0625, seed)
}

fn beside(parts: &[&Mat]) -> Mat {
    let rows: Vec<_> = (0..WIDTH)
        .flat_map(|row| {
            parts
                .iter()
                .map(move |part| &part.values[row * part.columns..][..part.columns])
        })
        .collect();
    Mat {
        columns: parts.iter().map(|part| part.columns).sum(),
        values: rows.concat(),
    }
}

fn stacked(parts: &[Mat]) -> Mat {
    Mat {
        columns: parts[0].columns,
        values: parts
            .iter()
            .map(|part| &part.values[..])
            .collect::<Vec<_>>()
            .concat(),
    }
}

fn by_head(f: impl Fn(usize) -> Mat) -> Mat {
    stacked(&(0..12).map(f).collect::<Vec<_>>())
}

fn program(name: &str) -> Text {
    let directory = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../../shared/mil");
    let weights = ["mask.bin", "rope_cos.bin", "rope_sin.bin"].map(|file| {
        (
            file.into(),
            fs::read(directory.join("weights").join(file))
                .unwrap()
                .into(),
        )
    });
    Text {
        source: fs::read_to_string(directory.join(name).with_extension("mil")).unwrap(),
        weights: weights.into(),
    }
}

/// Each part of the output must be within `tolerance` of its own norm.
fn check(text: &Text, input: &Mat, parts: &[Mat], tolerance: f32) {
    let shape = [parts.iter().map(Mat::rows).sum(), parts[0].columns];
    let output = run(
        &engine(M4, &[]),
        text,
        &[surface(&input.values, input.columns)],
        shape,
    )
    .unwrap();
    let mut got = output.iter();
    for (index, part) in parts.iter().enumerate() {
        let squares = part
            .values
            .iter()
            .zip(&mut got)
            .map(|(want, got)| ((got - want).powi(2), want * want));
        let (error, norm) = squares.fold((0.0, 0.0), |sums, (error, norm)| {
            (sums.0 + error, sums.1 + norm)
        });
        let relative = f32::sqrt(error / norm);
        assert!(relative < tolerance, "part {index} is off by {relative}");
    }
}

/// Causal attention weights: a row for each head and query.
fn attention_weights(q: &Mat, k: &Mat) -> Mat {
    by_head(|head| {
        let scores = q.head(head).times(true, &k.head(head), false);
        let raised = scores.map(|query, key, score| {
            if key <= query {
                (score / 8.0).exp()
            } else {
                0.0
            }
        });
        let sums: Vec<f32> = raised
            .values
            .chunks(TOKENS)
            .map(|row| row.iter().sum())
            .collect();
        raised.map(|query, _, x| x / sums[query])
    })
}

fn rope(x: &Mat) -> Mat {
    x.map(|channel, token, value| {
        let angle = token as f32 * 10000_f32.powf(-((channel % HEAD / 2 * 2) as f32) / HEAD as f32);
        let partner = if channel % 2 == 0 {
            -x.at(channel + 1, token)
        } else {
            x.at(channel - 1, token)
        };
        value * angle.cos() + partner * angle.sin()
    })
}

#[test]
#[ignore = "needs ../shared"]
fn projections() {
    let (x, y, a, b) = (
        activation(1),
        activation(2),
        weight(WIDTH, 3),
        weight(WIDTH, 4),
    );
    let (ax, by) = (a.times(true, &x, false), b.times(true, &y, false));
    check(
        &program("kvBwd"),
        &beside(&[&x, &y, &a, &b]),
        &[ax.map(|i, j, ax| ax + by.at(i, j))],
        1e-3,
    );
    check(&program("woFwd"), &beside(&[&x, &a]), &[ax], 1e-3);
}

#[test]
#[ignore = "needs ../shared"]
fn feed_forward() {
    let (x, y, [w1, w3, w2]) = (
        activation(1),
        activation(2),
        [3, 4, 5].map(|seed| weight(2048, seed)),
    );
    let (h1, h3) = (w1.times(true, &x, false), w3.times(true, &x, false));
    let gated = h1.map(|i, j, h| h / (1.0 + (-h).exp()) * h3.at(i, j));
    let next = w2
        .times(false, &gated, false)
        .map(|i, j, down| y.at(i, j) + down / 24_f32.sqrt());
    check(
        &program("ffnFused"),
        &beside(&[&x, &y, &w1, &w3, &w2]),
        &[next, h1, h3, gated],
        5e-3,
    );
}

#[test]
#[ignore = "needs ../shared"]
fn attention_forward_runs_on_an_m4_and_fails_on_an_m3() {
    let (x, weights) = (activation(1), [2, 3, 4].map(|seed| weight(WIDTH, seed)));
    let input = beside(&[&x, &weights[0], &weights[1], &weights[2]]);
    let [q, k, v] = weights.map(|weight| weight.times(true, &x, false));
    let (q, k) = (rope(&q), rope(&k));
    let p = attention_weights(&q, &k);
    let attended = by_head(|head| v.head(head).times(false, &p.head(head), true));
    check(&program("sdpaFwd"), &input, &[attended, q, k, v, x], 3e-3);
    assert!(refusal(&engine(M3, &[]), &program("sdpaFwd")).contains("concat along the width"));
}

#[test]
#[ignore = "needs ../shared"]
fn attention_backward() {
    let [q, k, v, gradient] = [1, 2, 3, 4].map(activation);
    let p = attention_weights(&q, &k);
    let dv = by_head(|head| gradient.head(head).times(false, &p.head(head), false));
    let dp = by_head(|head| gradient.head(head).times(true, &v.head(head), false));
    check(
        &program("sdpaBwd1"),
        &stacked(&[q.clone(), k.clone(), v, gradient]),
        &[dv, p.clone(), dp.clone()],
        3e-3,
    );

    let means: Vec<f32> = p
        .map(|i, j, p| p * dp.at(i, j))
        .values
        .chunks(TOKENS)
        .map(|row| row.iter().sum())
        .collect();
    let ds = p.map(|i, j, p| p * (dp.at(i, j) - means[i]) / 8.0);
    let dq = by_head(|head| k.head(head).times(false, &ds.head(head), true));
    let dk = by_head(|head| q.head(head).times(false, &ds.head(head), false));
    check(
        &program("sdpaBwd2"),
        &stacked(&[p, dp, q, k]),
        &[dq, dk],
        3e-3,
    );
}

#[test]
#[ignore = "needs ../shared"]
fn int8_chain() {
    let (mut file, mut rng) = (blob::Writer::default(), fastrand::Rng::with_seed(1));
    // Whole sixteenths times eighths are summed exactly, so no level can round the other way.
    let input = Mat::random(512, 4096, 8.0, 2);
    let mut x = input.clone();
    for layer in 0..3 {
        let levels: Vec<i8> = (0..512 * 512).map(|_| rng.i8(-8..=8) / 8).collect();
        let weight = Mat {
            columns: 512,
            values: levels.iter().map(|&level| f32::from(level) / 8.0).collect(),
        };
        let data = Tensor::new(
            Type::new(DType::I8, [512, 512, 1, 1]),
            bytemuck::cast_slice::<_, u8>(&levels).to_vec(),
        );
        assert_eq!(file.push(&data.unwrap()), Some(64 + layer * 262_208));
        x = weight.times(false, &x, false);
        if layer < 2 {
            x = x.map(|_, _, x| {
                (f16::from_f32(x).to_f32() * 8.0)
                    .round_ties_even()
                    .clamp(-128.0, 127.0)
                    / 8.0
            });
        }
    }
    let text = Text {
        weights: [("weight.bin".into(), file.finish())].into(),
        ..program("int8Chain")
    };
    check(&text, &input, &[x], 1e-3);
}
