//! llama2.c's f32 checkpoints, versions 0 and 1.

use std::sync::Arc;

use super::{Checkpoint, Imported, is_rotated, paired_row};
use crate::config::{Config, Linear, Norm, Parameter};
use crate::error::Result;
use crate::weights::{Edit, Weights};

/// Begins versions 1 and up. Version 0 begins with the sizes.
const MAGIC: u32 = 0x616b_3432;
/// llama2.c begins each story with this token, and stops at the next one.
pub(crate) const BOS: u32 = 1;
const EOS: u32 = 2;

const ATTENTION: [Linear; 4] = [Linear::Query, Linear::Key, Linear::Value, Linear::Output];
const FEED_FORWARD: [Linear; 3] = [Linear::Gate, Linear::Down, Linear::Up];

fn gains(config: &Config, norm: Norm) -> Vec<Parameter> {
    (0..config.layers)
        .map(|layer| Parameter::Gain(layer, norm))
        .collect()
}

fn matrices(config: &Config, linears: &[Linear]) -> Vec<Parameter> {
    let layers = |&linear| (0..config.layers).map(move |layer| Parameter::Weight(layer, linear));
    linears.iter().flat_map(layers).collect()
}

/// Version 0's order. Two RoPE tables follow, then the classifier if it is not tied.
pub(crate) fn version_0_order(config: &Config) -> Vec<Parameter> {
    [
        vec![Parameter::Embedding],
        gains(config, Norm::Attention),
        matrices(config, &ATTENTION),
        gains(config, Norm::FeedForward),
        matrices(config, &FEED_FORWARD),
        vec![Parameter::FinalGain],
    ]
    .concat()
}

fn version_1_order(config: &Config) -> Vec<Parameter> {
    [
        gains(config, Norm::Attention),
        gains(config, Norm::FeedForward),
        vec![Parameter::FinalGain, Parameter::Embedding],
        matrices(config, &ATTENTION),
        matrices(config, &FEED_FORWARD),
    ]
    .concat()
}

pub(super) fn read(mut file: Checkpoint) -> Result<Imported> {
    let unknown = "is not a config.json, or a llama2.c or maderix/ANE checkpoint";
    let header = file.header::<10>().map_err(|_| file.error(unknown))?;
    let versioned = header[0] == MAGIC;
    if versioned && header[1] != 1 {
        let version = header[1];
        return Err(file.error(format!(
            "is a llama2.c file of version {version}, but only 0 and 1 (f32) are read"
        )));
    }
    let sizes = &header[if versioned { 2 } else { 0 }..];
    let [width, hidden, layers, heads, kv_heads, vocab, context] =
        std::array::from_fn(|it| sizes[it] as usize);
    // Version 0 marks a separate classifier with a negative vocabulary.
    let vocab = vocab as i32;
    let config = Config {
        tied: if versioned {
            header[9] & 0xff != 0
        } else {
            vocab > 0
        },
        bos: Some(BOS),
        eos: vec![BOS, EOS],
        ..Config::llama(
            vocab.unsigned_abs() as usize,
            width,
            hidden,
            layers,
            (heads, kv_heads),
            context,
        )
    };
    config
        .validate()
        .map_err(|cause| file.error(format!("{unknown} (as llama2.c's, its {cause})")))?;
    let (header_bytes, order, tables) = match versioned {
        true => (256, version_1_order(&config), 0),
        false => (28, version_0_order(&config), context * config.head_dim),
    };
    file.expect(
        header_bytes,
        config.parameter_count() as u128 + tables as u128,
    )?;

    let head_dim = config.head_dim;
    let unpair: Edit = Arc::new(move |it| it.gather_rows(|row| paired_row(row, head_dim)));
    let mut weights = Weights::empty(file.path);
    for parameter in order {
        let edit = is_rotated(parameter).then(|| unpair.clone());
        weights.insert(parameter, file.next(parameter.shape(&config)), edit);
    }
    file.next(vec![tables]);
    if !config.tied {
        weights.insert(
            Parameter::Classifier,
            file.next(Parameter::Classifier.shape(&config)),
            None,
        );
    }
    Ok(Imported {
        config,
        weights,
        optimizer: None,
    })
}
