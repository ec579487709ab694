//! What a device must offer in order to run graphs.

use std::any::Any;

use serde::{Deserialize, Serialize};

use crate::{Array, Counters, DataType, Graph, NodeId, Result, Type};

/// What a tensor is for. With the backend and the type it decides the layout, so that programs
/// compiled apart agree, and one's output is the next one's input with no copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Holds exactly its declared type: ids, masters, moments, gradient sums, users' data.
    #[default]
    Plain,
    /// Passes between programs, in the device's layout and the context's precision.
    Activation,
    /// An activation that is kept only for a backward pass, and so may be rounded as the factors
    /// of a product are.
    Saved,
    /// A matrix `[out, in]`, or a vector of gains, staged for the device.
    Weight {
        /// How its elements are stored.
        format: Format,
        /// Whether it is also multiplied untransposed, as a backward pass does.
        transposed_too: bool,
    },
    /// Keys or values `[batch, slots, heads, width]`, written by rows and read by attention.
    Cache,
}

/// How a staged weight stores its elements. The graph sees the declared type in any case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Format {
    F32,
    Bf16,
    F16,
    Int8,
    Int4,
}

/// How far a backend may narrow the arithmetic that a graph declares.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Precision {
    /// As declared.
    #[default]
    F32,
    /// Products in bfloat16, sums in float32.
    Bf16,
    /// Float16 throughout.
    F16,
    /// Products of linear layers in int8.
    Int8,
}

/// Why a backend declines a node, in words for the user.
pub type Reason = String;

/// A device that compiles static graphs and holds tensors.
pub trait Backend: Send + Sync {
    /// Whether this device computes `node` correctly, itself or through its decomposition.
    fn takes(&self, graph: &Graph, node: NodeId) -> Result<(), Reason>;

    /// A zeroed tensor of a static type.
    fn alloc(&self, ty: &Type, role: Role) -> Result<Buffer>;

    /// A tensor that holds `data`, converted to `dtype`. It may share the array's memory.
    fn constant(&self, data: &Array, dtype: DataType, role: Role) -> Result<Buffer> {
        let mut buffer = self.alloc(&data.ty().with_dtype(dtype), role)?;
        buffer.write(data.dtype(), data.bytes())?;
        Ok(buffer)
    }

    /// Plans a static graph whose nodes it all takes.
    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>>;
}

/// A compiled graph. It may be run from several threads at once.
pub trait Program: Send + Sync {
    /// Computes the outputs and updates the state. Each list follows the graph's ports, and each
    /// tensor came from this backend with its port's type and role.
    fn run(
        &self,
        inputs: &[&Buffer],
        outputs: &mut [&mut Buffer],
        state: &mut [&mut Buffer],
    ) -> Result<()>;

    /// What one run adds to an [`Accelerator`](crate::Accelerator)'s counters, if that is known.
    fn counts(&self) -> Option<Counters> {
        None
    }
}

/// A tensor's memory on some backend, which downcasts it through [`Any`].
pub type Buffer = Box<dyn Storage>;

/// The host's access to a backend's tensor.
pub trait Storage: Any + Send + Sync {
    /// Replaces the contents by dense elements of `dtype`: the tensor's own type or, for a float
    /// tensor, any float type. The caller has checked the length and the alignment.
    fn write(&mut self, dtype: DataType, dense: &[u8]) -> Result<()>;

    /// Copies the contents out as dense elements of `dtype`, under the rules of [`Self::write`].
    fn read(&self, dtype: DataType, dense: &mut [u8]) -> Result<()>;

    /// Lends the memory, with no copy. Fails where no [`Layout`] describes it.
    fn map(&self, visit: &mut dyn FnMut(HostView<&[u8]>)) -> Result<()>;

    /// Lends the memory for writing, with no copy.
    fn map_mut(&mut self, visit: &mut dyn FnMut(HostView<&mut [u8]>)) -> Result<()>;

    /// Takes another shape that fits the memory first allocated, without allocating. Elements keep
    /// their row-major order, and those gained are zero.
    fn resize(&mut self, shape: &[usize]) -> Result<()>;
}

/// A tensor's own memory, and how to read it.
#[derive(Debug)]
pub struct HostView<B> {
    /// The type as stored, which may be narrower than the declared one.
    pub dtype: DataType,
    /// Where each element lies.
    pub layout: Layout,
    /// The memory.
    pub bytes: B,
}

/// Where the elements of a mapped tensor lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Row-major, with no gaps.
    Dense,
    /// Row-major, with a gap after each row.
    Rows {
        /// Elements in a row.
        len: usize,
        /// Elements from the start of one row to the next.
        stride: usize,
    },
}
