//! The CPU backend: it runs every valid graph, and is the oracle and fallback of the others.
//!
//! Compiling turns a graph into a list of steps. Each is a kernel with its operands' places
//! already worked out, so a dispatch allocates nothing and looks nothing up.
//!
//! ```
//! use milane_cpu::{Cpu, Options};
//! use milane_graph::{Array, Backend, Builder, DataType, Role, Type};
//!
//! let builder = Builder::new();
//! let x = builder.input("x", Type::f32([2]))?;
//! let graph = builder.build([("y", (x + 1.0)?.relu()?)])?;
//!
//! let cpu = Cpu::new(Options::default())?;
//! let x = cpu.constant(&Array::new(&[2], vec![-3f32, 3.0])?, DataType::F32, Role::Plain)?;
//! let mut y = cpu.alloc(&Type::f32([2]), Role::Plain)?;
//! cpu.compile(&graph)?.run(&[&x], &mut [&mut y], &mut [])?;
//!
//! let mut values = [0f32; 2];
//! y.read(DataType::F32, bytemuck::cast_slice_mut(&mut values))?;
//! assert_eq!(values, [0.0, 4.0]);
//! # Ok::<(), milane_graph::Error>(())
//! ```
#![forbid(unsafe_code)]

mod buffer;
mod device;
mod form;
mod packed;
mod plan;
mod profile;
mod program;
mod steps;

use std::sync::Arc;

use milane_graph::{
    Array, Backend, Buffer, DataType, Graph, NodeId, Precision, Program, Reason, Result, Role, Type,
};
use milane_kernels::Isa;

use buffer::CpuBuffer;
use device::Device;
pub use profile::StepTime;

/// How a [`Cpu`] computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// How many threads work on a dispatch; 0 means every core.
    pub threads: usize,
    /// How far matrix products may be narrowed.
    pub precision: Precision,
}

/// The CPU as a [`Backend`]. Clones share their threads and working memory.
#[derive(Clone, Debug)]
pub struct Cpu(Arc<Device>);

impl Cpu {
    /// Starts the threads. Fails if `MILANE_ISA` names instructions that this CPU lacks.
    pub fn new(options: Options) -> Result<Self> {
        Device::new(options).map(|device| Self(Arc::new(device)))
    }

    /// Whether this CPU multiplies bfloat16 natively, so that [`Precision::Bf16`] is faster.
    pub fn has_fast_bf16() -> bool {
        Isa::current().has_bf16()
    }

    /// How many threads work on a dispatch.
    pub fn threads(&self) -> usize {
        self.0.pool.threads()
    }

    /// Times every step that is dispatched from now on.
    pub fn start_profile(&self) {
        self.0.pool.time_loops(true);
        self.0.profile.start();
    }

    /// Stops timing, and gives the total for each kind of step, longest first.
    pub fn finish_profile(&self) -> Vec<StepTime> {
        self.0.pool.time_loops(false);
        self.0.profile.finish()
    }
}

impl Backend for Cpu {
    fn takes(&self, _graph: &Graph, _node: NodeId) -> Result<(), Reason> {
        Ok(())
    }

    fn alloc(&self, ty: &Type, role: Role) -> Result<Buffer> {
        Ok(Box::new(CpuBuffer::zeroed(&self.0, ty, role)?))
    }

    fn constant(&self, data: &Array, dtype: DataType, role: Role) -> Result<Buffer> {
        Ok(Box::new(CpuBuffer::holding(&self.0, data, dtype, role)?))
    }

    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>> {
        Ok(Box::new(
            self.0.isa.scope(|| plan::compile(&self.0, graph))?,
        ))
    }
}
