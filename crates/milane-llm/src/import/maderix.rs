//! Checkpoints of maderix/ANE's trainers, turned into the Llama that computes the same function.
//!
//! The dynamic trainer (version 4) rotates neighbouring rows, gives query head `h` the key/value
//! head `h % kv_heads`, and scales both residual branches by `1 / √(2 · layers)`. Its "Qwen3" has no
//! Q/K norm, so it is a Llama too. The static trainer (version 2) has no RoPE at all.

use std::sync::Arc;

use super::{Checkpoint, Imported, ImportedOptimizer, llama2c, paired_row};
use crate::config::{Config, Linear, Norm, Parameter, RopeScaling};
use crate::error::Result;
use crate::weights::{Edit, Stored, Weights};

pub(super) const MAGIC: u32 = 0x424c_5a54;
const HEADER_BYTES: usize = 96;
const STATIC: u32 = 2;
const DYNAMIC: u32 = 4;
/// Makes every angle zero in f32, in a way that transformers and llama.cpp understand.
const NO_ROPE: RopeScaling = RopeScaling::Linear(1e20);
const LINEARS: [Linear; 7] = [
    Linear::Query,
    Linear::Key,
    Linear::Value,
    Linear::Output,
    Linear::Gate,
    Linear::Down,
    Linear::Up,
];

pub(super) fn read(mut file: Checkpoint) -> Result<Imported> {
    let header = file.header::<{ HEADER_BYTES / 4 }>()?;
    let config = config(&header).map_err(|cause| file.error(cause))?;
    file.expect(HEADER_BYTES, 3 * config.parameter_count() as u128)?;
    let (dynamic, adam_step) = (header[1] == DYNAMIC, header[20] as usize);

    // The static trainer's second beta is 0.999. Rescaling keeps the bias-corrected value.
    let filled = |beta: f64| 1.0 - beta.powf(adam_step.max(1) as f64);
    let v_scale = if dynamic {
        1.0
    } else {
        filled(0.95) / filled(0.999)
    };
    let [mut weights, mut m, mut v] = [(); 3].map(|()| Weights::empty(file.path));
    for group in groups(&config) {
        for &parameter in &group {
            let edit = edit(
                &config,
                dynamic,
                parameter,
                residual_scale(&config, dynamic, parameter),
            );
            weights.insert(parameter, file.next(parameter.shape(&config)), edit);
        }
        for &parameter in &group {
            // A matrix that takes in the scale gets a gradient that is larger by as much.
            let growth = residual_scale(&config, dynamic, parameter).recip();
            for (moments, scale) in [(&mut m, growth), (&mut v, growth * growth * v_scale)] {
                moments.insert(
                    parameter,
                    file.next(parameter.shape(&config)),
                    edit(&config, dynamic, parameter, scale),
                );
            }
        }
    }
    let optimizer = ImportedOptimizer {
        adam_step,
        lr: f32::from_bits(header[10]),
        m,
        v,
    };
    Ok(Imported {
        config,
        weights,
        optimizer: Some(optimizer),
    })
}

fn config(header: &[u32; HEADER_BYTES / 4]) -> Result<Config, String> {
    let [layers, vocab, width, hidden, heads, context] =
        std::array::from_fn(|it| header[4 + it] as usize);
    let mut config = Config::llama(vocab, width, hidden, layers, (heads, heads), context);
    // Both trainers learn from llama2.c's token files.
    (config.bos, config.eos) = (Some(llama2c::BOS), vec![llama2c::BOS]);
    match header[1] {
        STATIC => config.rope.scaling = NO_ROPE,
        DYNAMIC => (config.kv_heads, config.head_dim) = (header[21] as usize, header[22] as usize),
        version => {
            return Err(format!(
                "is a maderix/ANE checkpoint of version {version}, but only {STATIC} and {DYNAMIC} are read"
            ));
        }
    }
    config
        .validate()
        .map_err(|cause| format!("has a damaged header: {cause}"))?;
    Ok(config)
}

/// The file holds each group's weights, then both moments of each of them in turn.
fn groups(config: &Config) -> impl Iterator<Item = Vec<Parameter>> {
    let layer = |layer| {
        let gains = [Norm::Attention, Norm::FeedForward].map(|it| Parameter::Gain(layer, it));
        LINEARS
            .map(|it| Parameter::Weight(layer, it))
            .into_iter()
            .chain(gains)
            .collect()
    };
    (0..config.layers)
        .map(layer)
        .chain([vec![Parameter::FinalGain], vec![Parameter::Embedding]])
}

fn residual_scale(config: &Config, dynamic: bool, parameter: Parameter) -> f64 {
    match parameter {
        Parameter::Weight(_, Linear::Output | Linear::Down) if dynamic => {
            (2.0 * config.layers as f64).sqrt().recip()
        }
        _ => 1.0,
    }
}

/// Reorders a parameter, or a moment of it, and multiplies it by `scale`.
fn edit(config: &Config, dynamic: bool, parameter: Parameter, scale: f64) -> Option<Edit> {
    let (heads, kv_heads, head_dim) = (config.heads, config.kv_heads, config.head_dim);
    // Our head `h` is number `h % group` of those that use key/value head `h / group`.
    let group = heads / kv_heads;
    let their_head = move |head: usize| head / group + head % group * kv_heads;
    let linear = match parameter {
        Parameter::Weight(_, linear @ (Linear::Query | Linear::Key | Linear::Output))
            if dynamic =>
        {
            Some(linear)
        }
        _ if scale == 1.0 => return None,
        _ => None,
    };
    Some(Arc::new(move |tensor| {
        let ordered = match linear {
            Some(Linear::Query) => tensor.gather_rows(|row| {
                their_head(row / head_dim) * head_dim + paired_row(row % head_dim, head_dim)
            }),
            Some(Linear::Key) => tensor.gather_rows(|row| paired_row(row, head_dim)),
            Some(_) => tensor.gather_runs(4 * head_dim, |run| {
                run - run % heads + their_head(run % heads)
            }),
            None => tensor.clone(),
        };
        let values = ordered.to_f32().into_iter().map(|it| it * scale as f32);
        Stored::from_f32(ordered.shape, values.collect())
    }))
}
