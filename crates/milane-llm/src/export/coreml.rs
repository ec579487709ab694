//! A stateful Core ML package for apps: `prefill` and `decode` over one cache and one set of weights.

use std::collections::{BTreeMap, HashMap};
use std::fs;

use milane::convert::Conversion;
use milane::{Array, Builder, Context, DataType, Device, Graph, Operand, Precision, Role, Type};

use super::{Exported, Job, Storage, hf};
use crate::config::{Config, Parameter};
use crate::error::{At, Error, Result};
use crate::generate::graphs::{Block, Graphs, LAST, LOGITS};
use crate::model::{Model, Rotary, Slot, Staging, Values, Window, array, in_layer, port};
use crate::weights::Dtype;

/// The tokens that `prefill` takes.
const CHUNK: usize = 64;
/// The cache's length unless one is asked for. Every step attends to all of it.
const USUAL_CONTEXT: usize = 2048;
/// The weights that share one scale in 4 bits.
const BLOCK: usize = 32;
/// The least normal float16.
const LEAST_SCALE: f64 = 1.0 / 16384.0;

pub(super) fn write(job: &mut Job) -> Result<Exported> {
    let (config, path) = (job.config, job.options.out.as_path());
    let levels = match job.options.storage {
        None | Some(Storage::Float(Dtype::F16)) => None,
        Some(Storage::Int8) => Some(DataType::I8),
        Some(Storage::Int4) => Some(DataType::I4),
        Some(Storage::Float(_)) => {
            return Err(Error::invalid(
                "--format coreml holds f16, or quantized weights",
            ));
        }
    };
    let slots = job
        .options
        .context
        .unwrap_or(config.context.min(USUAL_CONTEXT));
    if !(2..=config.context).contains(&slots) {
        return Err(Error::Invalid(format!(
            "--context is {slots}, but this model takes 2 to {} tokens",
            config.context
        )));
    }
    Conversion::check_destination(path, job.options.force)?;
    let text_folder = path.with_extension("tokenizer");
    if job.source.is_stored_at(&text_folder) || (text_folder.exists() && !job.options.force) {
        return Err(Error::file(
            text_folder,
            "exists; choose another --out, or replace it with --force",
        ));
    }

    let (cpu, mut weights) = (Context::new(Device::Cpu)?, BTreeMap::new());
    for parameter in config.parameters() {
        let stored = job.tensor(parameter)?;
        let weight = Weight::new(&cpu, parameter, &array(&stored)?, levels)?;
        weights.insert(Slot::Base(parameter).name(), weight);
        stored.release();
    }
    let model = Model {
        config: config.clone(),
        lora: None,
    };
    let staging = Staging::new(&Values::new(&model, job.source), Precision::F16, None)?;
    let function = |seq| {
        let window = Window {
            lines: 1,
            seq,
            packed: false,
            cache: Some(slots),
        };
        function(
            Graphs {
                model: &model,
                staging,
                constants: None,
                window,
            },
            &weights,
            slots,
        )
    };
    let (decode, prefill) = (function(1)?, function(CHUNK.min(slots))?);
    let conversion = Conversion::of_functions(
        &[("decode", &decode), ("prefill", &prefill)],
        Precision::F16,
    )?;
    conversion.write(path)?;

    let mut files = vec![path.to_owned()];
    if job.tokenizer.is_some() {
        fs::create_dir_all(&text_folder).at(&text_folder)?;
        hf::write_text_side(job, &text_folder, Dtype::F16)?;
        files.push(text_folder);
    }
    let note = format!(
        "`prefill` reads up to {} tokens and `decode` one, into a state that holds {slots}",
        CHUNK.min(slots)
    );
    Ok(Exported {
        files,
        bytes: conversion.bytes() as u64,
        notes: vec![note],
    })
}

/// A weight as the package stores it.
enum Weight {
    Half(Array),
    Quantized { levels: Array, scales: Array },
}

impl Weight {
    /// Eight bits get a scale for each row, which suits the Neural Engine, and four get one for
    /// each block. The embedding and the classifier keep at least eight.
    fn new(
        cpu: &Context,
        parameter: Parameter,
        values: &Array,
        levels: Option<DataType>,
    ) -> Result<Self> {
        let builder = Builder::new();
        let x = builder
            .input("x", values.ty().clone())?
            .cast(DataType::F32)?;
        let total = x
            .cast(DataType::F16)?
            .cast(DataType::F32)?
            .abs()?
            .reduce_sum(x.axes(), false)?;
        let mut outputs = vec![("total", total)];
        match (levels, &values.ty().sizes()[..]) {
            (Some(dtype), &[rows, columns]) => {
                let has_blocks = dtype == DataType::I4
                    && matches!(parameter, Parameter::Weight(..))
                    && columns.is_multiple_of(BLOCK);
                let (dtype, len) = if has_blocks {
                    (dtype, BLOCK)
                } else {
                    (DataType::I8, columns)
                };
                let (blocks, most) = (
                    x.reshape([rows, columns / len, len])?,
                    f64::from(1 << (dtype.bits() - 1)),
                );
                let (above, below) = (
                    (blocks.reduce_max([2], false)? / (most - 1.0))?,
                    (blocks.reduce_min([2], false)? / -most)?,
                );
                let scales = above
                    .max(below)?
                    .max(x.scalar(LEAST_SCALE)?)?
                    .cast(DataType::F16)?;
                let zeros = zeros(&builder, scales.ty().with_dtype(dtype))?;
                outputs.extend([
                    ("scales", scales),
                    (
                        "levels",
                        x.quantize_linear(scales.cast(DataType::F32)?, zeros)?,
                    ),
                ]);
            }
            _ => outputs.push(("half", x.cast(DataType::F16)?)),
        }
        let mut results = cpu
            .build(&builder.build(outputs)?)?
            .compute(&[("x", values)])?;
        if !results[0].values::<f32>()?[0].is_finite() {
            return Err(Error::Invalid(format!(
                "{parameter} holds a value that float16 does not"
            )));
        }
        let first = results.remove(1);
        Ok(match results.get(1) {
            Some(levels) => Self::Quantized {
                levels: levels.clone(),
                scales: first,
            },
            None => Self::Half(first),
        })
    }

    /// The cast only satisfies the model's declared types; narrowing removes it.
    fn operand<'b>(&self, builder: &'b Builder) -> milane::Result<Operand<'b>> {
        let half = match self {
            Self::Half(values) => builder.constant(values.clone())?,
            Self::Quantized { levels, scales } => {
                let zeros = zeros(builder, scales.ty().with_dtype(levels.dtype()))?;
                builder
                    .constant(levels.clone())?
                    .dequantize_linear(builder.constant(scales.clone())?, zeros)?
            }
        };
        half.cast(DataType::F32)
    }
}

fn zeros(builder: &Builder, ty: Type) -> milane::Result<Operand<'_>> {
    builder.constant(Array::filled_by(ty, |_| Ok(()))?)
}

/// From `tokens`, the `position` of the first and, of several, the index of the `last`, to logits.
fn function(
    graphs: Graphs<'_>,
    weights: &BTreeMap<String, Weight>,
    slots: usize,
) -> milane::Result<Graph> {
    let (builder, config, seq) = (Builder::new(), &graphs.model.config, graphs.window.seq);
    let scalar = |name| builder.input(name, Type::i32([1]));
    let tokens = builder.input(port::TOKENS, Type::i32([seq]))?;
    let positions = (scalar("position")?.clamp(0, (slots - seq) as i64)? + builder.iota(seq)?)?
        .reshape([1, seq])?;
    let mut known = HashMap::from([(port::POSITIONS.to_owned(), positions)]);
    if seq > 1 {
        known.insert(LAST.into(), scalar(LAST)?);
    }
    for (name, table) in [port::COS, port::SIN]
        .into_iter()
        .zip(rotary_tables(config, slots)?)
    {
        known.insert(name.into(), builder.constant(table)?.gather(positions, 0)?);
    }
    for (name, weight) in weights {
        known.insert(name.clone(), weight.operand(&builder)?);
    }

    let mut x = known[&Slot::EMBEDDING.name()].gather(tokens, 0)?;
    let blocks = (0..config.layers).map(Block::Layer).chain([Block::Head]);
    for (at, block) in blocks.enumerate() {
        let graph = graphs.build(block)?;
        let input = |name: &str| {
            if name == port::X {
                x
            } else {
                known[&in_layer(name, at)]
            }
        };
        let inputs: Vec<_> = graph.inputs().iter().map(|it| input(&it.name)).collect();
        let state = |it: &milane::Port| {
            builder.state(
                &in_layer(&it.name, at).replace('.', "_"),
                graph.ty(it.value).clone(),
                Role::Cache,
            )
        };
        let states = graph
            .states()
            .iter()
            .map(state)
            .collect::<milane::Result<Vec<_>>>()?;
        x = builder.inline(&graph, &inputs, &states)?[0];
    }
    builder.build([(LOGITS, x)])
}

/// Cosines and sines, each `[slots, head_dim / 2]`.
fn rotary_tables(config: &Config, slots: usize) -> milane::Result<[Array; 2]> {
    let [cos, sin] = Rotary::new(config)
        .tables(slots)
        .clone()
        .map(|table| Array::new(&[slots, config.head_dim / 2], table));
    Ok([cos?, sin?])
}
