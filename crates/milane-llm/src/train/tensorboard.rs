//! A run's events again, as a file for TensorBoard and `wandb sync`.
//!
//! It is a TFRecord file: each record is a length, a protobuf `Event`, and a checksum of each.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use prost::Message;

use super::events::{Event, Step, now};
use crate::error::{At, Result};

const PREFIX: &str = "events.out.tfevents.";
const SUFFIX: &str = ".milane";

#[derive(Message)]
struct Record {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    value: Option<f32>,
}

pub(super) struct Board {
    path: PathBuf,
    out: BufWriter<File>,
    /// When the last event happened, in seconds since 1970.
    time: f64,
}

impl Board {
    pub fn is_file(path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with(PREFIX) && name.ends_with(SUFFIX)
    }

    /// Begins a file in a run folder. Its name is new, so a TensorBoard that is running finds it.
    pub fn create(dir: &Path) -> Result<Self> {
        let time = now();
        let path = dir.join(format!("{PREFIX}{time:.3}{SUFFIX}"));
        let out = BufWriter::new(File::create_new(&path).at(&path)?);
        let mut board = Self { path, out, time };
        board.write(Record {
            file_version: Some("brain.Event:2".into()),
            ..Record::default()
        })?;
        Ok(board)
    }

    /// Adds an event that has just happened.
    pub fn add(&mut self, event: &Event) -> Result<()> {
        self.time = now();
        self.write_scalars(event)?;
        self.out.flush().at(&self.path)
    }

    /// Adds an event of an earlier process, at the time that the steps before it add up to.
    pub fn replay(&mut self, event: &Event) -> Result<()> {
        match event {
            Event::Start(start) => self.time = start.time.unwrap_or(self.time),
            Event::Step(step) => self.time += step.step_ms / 1e3,
            _ => {}
        }
        self.write_scalars(event)
    }

    fn write_scalars(&mut self, event: &Event) -> Result<()> {
        let scalars = match event {
            Event::Step(step) => scalars(step),
            Event::Validation(it) => vec![("validation/loss", Some(it.loss))],
            _ => return Ok(()),
        };
        let scalar = |(tag, value): (&str, Option<f64>)| {
            Some(Scalar {
                tag: tag.into(),
                value: Some(value? as f32),
            })
        };
        let summary = Summary {
            values: scalars.into_iter().filter_map(scalar).collect(),
        };
        self.write(Record {
            step: event.step() as i64,
            summary: Some(summary),
            ..Record::default()
        })
    }

    fn write(&mut self, record: Record) -> Result<()> {
        let data = Record {
            wall_time: self.time,
            ..record
        }
        .encode_to_vec();
        let length = (data.len() as u64).to_le_bytes();
        let framed = [&length[..], &checksum(&length), &data, &checksum(&data)].concat();
        self.out.write_all(&framed).at(&self.path)
    }
}

fn scalars(step: &Step) -> Vec<(&'static str, Option<f64>)> {
    let watts = step.usage.and_then(|it| it.watts);
    vec![
        ("train/loss", Some(step.loss)),
        ("train/lr", Some(step.lr)),
        ("train/grad_norm", Some(step.grad_norm)),
        ("train/scale", step.scale.map(f64::from)),
        ("speed/tokens", Some(step.tokens as f64)),
        ("speed/step_ms", Some(step.step_ms)),
        (
            "speed/tokens_per_s",
            Some(step.tokens as f64 / step.step_ms * 1e3),
        ),
        ("machine/cpu_percent", step.usage.map(|it| it.cpu_percent)),
        (
            "machine/memory_bytes",
            step.usage.map(|it| it.memory_bytes as f64),
        ),
        ("machine/ane_watts", watts.map(|it| it.ane)),
        ("machine/gpu_watts", watts.map(|it| it.gpu)),
        ("machine/cpu_watts", watts.map(|it| it.cpu)),
    ]
}

/// CRC-32C, masked as TFRecord has it.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    const CRC: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI);
    CRC.checksum(bytes)
        .rotate_right(15)
        .wrapping_add(0xa282_ead8)
        .to_le_bytes()
}
