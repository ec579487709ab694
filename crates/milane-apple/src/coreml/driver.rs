//! What the backend needs from Core ML, real or simulated: only files, bytes and surfaces pass.

use std::{any::Any, fmt, path::Path, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::Surface;

/// Core ML.
pub trait Driver: Send + Sync {
    /// The system's build. Compiled models are cached apart for each.
    fn build(&self) -> &str;

    /// Whether this is the simulator.
    fn is_simulated(&self) -> bool;

    /// Compiles the `.mlpackage` at `package` into the directory `compiled`, which does not exist
    /// yet. On failure, nothing is left anywhere else.
    fn compile(&self, package: &Path, compiled: &Path) -> Result<(), Error>;

    /// Loads the default function of a model.
    fn load(&self, source: Source<'_>, units: ComputeUnits) -> Result<Box<dyn Model>, Error>;

    /// Where Core ML expects to run each op of a compiled model's `main`.
    fn placement(&self, compiled: &Path, units: ComputeUnits) -> Result<Vec<Placement>, Error>;

    /// Makes an array over our memory, with no copy.
    fn wrap(&self, memory: &Surface, layout: &Layout) -> Result<Box<dyn Array>, Error>;
}

/// A loaded model.
pub trait Model: Send {
    /// Runs the model, then calls `receive` once for each of `outputs`, with its position.
    ///
    /// An output may come with a backing: an array that Core ML is asked to write it into. No
    /// backing is locked while `receive` runs, and no bytes that `receive` gets lie in one.
    fn predict(
        &mut self,
        inputs: &[(&str, &dyn Array)],
        outputs: &[(&str, Option<&dyn Array>)],
        receive: &mut dyn FnMut(usize, Returned<'_>) -> Result<(), Error>,
    ) -> Result<(), Error>;
}

/// An `MLMultiArray` that views our memory, and keeps it alive.
pub trait Array: Any + Send + Sync {
    /// The memory.
    fn memory(&self) -> &Surface;

    /// How elements lie in it.
    fn layout(&self) -> &Layout;
}

/// What a prediction gave for one output.
#[derive(Clone, Copy, Debug)]
pub enum Returned<'a> {
    /// The very object that was proposed as its backing.
    Backing,
    /// Some other array, which may have any type and strides, and may alias an input.
    Other {
        /// How its elements lie.
        layout: &'a Layout,
        /// Its memory, which is good only during the call.
        bytes: &'a [u8],
    },
}

/// Where a model comes from.
#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    /// A directory that [`Driver::compile`] made, perhaps since renamed.
    Compiled(&'a Path),
    /// The two files of a package, in memory.
    Memory {
        /// `model.mlmodel`.
        model: &'a [u8],
        /// `weights/weight.bin`, or nothing.
        weights: &'a [u8],
    },
}

/// The element types that cross Core ML's boundary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// fp16.
    F16,
    /// fp32.
    F32,
    /// int32.
    I32,
}

impl Element {
    /// The size in bytes.
    pub fn size(self) -> usize {
        if self == Element::F16 { 2 } else { 4 }
    }
}

/// The type, shape and strides of an array.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The type of each element.
    pub element: Element,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The distance between neighbours along each axis, in elements.
    pub strides: Vec<usize>,
}

impl Layout {
    /// Row-major, with no gaps.
    pub fn dense(element: Element, shape: &[usize]) -> Layout {
        Layout::padded(element, shape, 1)
    }

    /// Row-major, with each row padded to a multiple of `row_align` elements.
    pub fn padded(element: Element, shape: &[usize], row_align: usize) -> Layout {
        let mut strides = vec![1; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = (strides[axis] * shape[axis]).next_multiple_of(row_align);
        }
        Layout {
            element,
            shape: shape.to_vec(),
            strides,
        }
    }

    /// Whether these are exactly the rows of `memory` as an image, so that it can be a pixel buffer.
    pub fn is_image_of(&self, memory: &Surface) -> bool {
        let size = self
            .shape
            .split_last()
            .map(|(&width, outer)| (width, outer.iter().product()));
        size.is_some()
            && size == memory.image_size()
            && *self == Layout::padded(Element::F16, &self.shape, Surface::ROW_ALIGN / 2)
    }

    /// The bytes from the first element to the end of the last.
    pub fn span(&self) -> usize {
        if self.shape.contains(&0) {
            return 0;
        }
        let axes = self.shape.iter().zip(&self.strides);
        let last: usize = axes.map(|(len, stride)| (len - 1) * stride).sum();
        (last + 1) * self.element.size()
    }
}

/// The processors that Core ML may use. This is a permission, not a placement.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ComputeUnits {
    /// The CPU only.
    Cpu,
    /// The CPU and the GPU.
    #[default]
    Gpu,
    /// The CPU and the Neural Engine.
    Ane,
    /// All three.
    All,
}

impl ComputeUnits {
    /// Every choice.
    pub const ALL: [Self; 4] = [Self::Cpu, Self::Gpu, Self::Ane, Self::All];
}

impl FromStr for ComputeUnits {
    type Err = serde::de::value::Error;

    /// Reads `cpu`, `gpu`, `ane` or `all`.
    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(name))
    }
}

impl fmt::Display for ComputeUnits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            ComputeUnits::Cpu => "CPU only",
            ComputeUnits::Gpu => "CPU and GPU",
            ComputeUnits::Ane => "CPU and Neural Engine",
            ComputeUnits::All => "all compute units",
        })
    }
}

/// One of the processors behind Core ML.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Processor {
    /// The CPU.
    Cpu,
    /// The GPU.
    Gpu,
    /// The Neural Engine.
    Ane,
}

impl fmt::Display for Processor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Processor::Cpu => "CPU",
            Processor::Gpu => "GPU",
            Processor::Ane => "Neural Engine",
        })
    }
}

/// Core ML's forecast for one op. Ops that cost nothing, such as constants, have none.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Placement {
    /// The MIL op, such as `conv`.
    pub op: String,
    /// The MIL name of its first result.
    pub output: String,
    /// Where it is expected to run.
    pub processor: Processor,
    /// Its share of the model's cost, from 0 to 1.
    pub cost: Option<f64>,
}

/// Why Core ML did not do what was asked. Each message carries Core ML's own text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// This system has no Core ML, or too old a one.
    #[error("Core ML is unavailable: {0}")]
    Unavailable(String),
    /// The package did not compile.
    #[error("Core ML could not compile the model: {0}")]
    Compile(String),
    /// The model did not load.
    #[error("Core ML could not load the model: {0}")]
    Load(String),
    /// An array could not be made or read.
    #[error("Core ML could not use an array: {0}")]
    Array(String),
    /// A prediction failed, and its outputs must not be used.
    #[error("Core ML failed to run the model: {0}")]
    Predict(String),
}
