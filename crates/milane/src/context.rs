//! A device, and the tensors and executables made on it.

use std::any::Any;
use std::path::Path;
use std::sync::Arc;

use milane_cpu::{Cpu, StepTime};
use milane_graph::ops::{ImageLayout, SupportLimits};

use crate::devices::Devices;
use crate::partition::Arithmetic;
use crate::{
    Array, CoreMl, Costs, Counters, DataType, Executable, Graph, Op, Options, Precision, Result,
    Role, Tensor, Type,
};

/// WebNN's `MLContext`. Clones share the device.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<Devices>);

impl Context {
    /// Opens a device, or says why it cannot.
    pub fn new(options: impl Into<Options>) -> Result<Self> {
        Devices::open(options.into()).map(|devices| Self(Arc::new(devices)))
    }

    /// The precision that work must allow in order to run on the device that `options` name, or for
    /// [`Device::Auto`](crate::Device) on the best one, if that device has only one.
    pub fn required_precision(options: &Options) -> Option<Precision> {
        crate::devices::is_neural_engine(options).then_some(Precision::F16)
    }

    /// The device in words, such as `simulated M4 Neural Engine, fast plan`.
    pub fn description(&self) -> &str {
        &self.0.description
    }

    /// What the device beside the CPU, and the CPU for it, have done since the context was opened.
    /// `None` where there is only the CPU.
    pub fn counters(&self) -> Option<Counters> {
        let device = self.0.accelerator.as_ref()?;
        Some(device.counters() + *self.0.tally.lock())
    }

    /// From now on, writes each new Neural Engine program into a folder under `directory`, as the
    /// MIL text and blobs that the engine gets and as a Core ML package.
    /// Gives `false` on other devices.
    pub fn write_programs_to(&self, directory: &Path) -> bool {
        let device = self.0.accelerator.as_ref();
        device.is_some_and(|device| device.write_programs_to(directory))
    }

    /// What the partitioner takes work on the device to cost.
    pub fn costs(&self) -> Option<Costs> {
        self.0.accelerator.as_ref()?.costs()
    }

    /// The Core ML backend, with its statistics and load diagnostics, if that is the device.
    pub fn coreml(&self) -> Option<&CoreMl> {
        (self.0.accelerator.as_deref()? as &dyn Any).downcast_ref()
    }

    /// The settings in force, with the device and the thread count resolved.
    pub fn options(&self) -> &Options {
        &self.0.options
    }

    /// Whether this machine's CPU multiplies bfloat16 faster than float32.
    pub fn cpu_has_fast_bf16() -> bool {
        Cpu::has_fast_bf16()
    }

    /// WebNN's `opSupportLimits`. Every context takes every valid graph, since what its device
    /// cannot compute runs on the CPU.
    ///
    /// ```
    /// # use milane::{Context, DataType, Device};
    /// let limits = Context::new(Device::Cpu)?.op_support_limits();
    /// assert_eq!(limits.ops["conv2d"]["filter"].data_types, [DataType::F32, DataType::F16]);
    /// # Ok::<(), milane::Error>(())
    /// ```
    pub fn op_support_limits(&self) -> SupportLimits {
        SupportLimits::of_builder(match self.options().device {
            crate::Device::Cpu => ImageLayout::Nhwc,
            _ => ImageLayout::Nchw,
        })
    }

    /// Compiles a graph. One with named dimensions is compiled for each shape on first use.
    pub fn build(&self, graph: &Graph) -> Result<Executable> {
        Executable::new(self.clone(), graph, Arithmetic::Narrowed)
    }

    /// [`Self::build`] for a graph that needs the range and precision that it declares, such as an
    /// optimizer's. A device that would narrow it leaves it to the CPU.
    pub fn build_exact(&self, graph: &Graph) -> Result<Executable> {
        Executable::new(self.clone(), graph, Arithmetic::Declared)
    }

    /// A zeroed tensor. A named dimension starts at its bound, which is the capacity.
    pub fn tensor(&self, ty: Type) -> Result<Tensor> {
        self.tensor_as(ty, Role::Plain)
    }

    /// A zeroed tensor for ports of `role`.
    pub fn tensor_as(&self, ty: Type, role: Role) -> Result<Tensor> {
        ty.validate()?;
        let ty = ty.with_shape(ty.sizes());
        ty.validate()?;
        Ok(Tensor::new(
            self.clone(),
            self.0.home(&ty, role).alloc(&ty, role)?,
            &ty,
            role,
            true,
        ))
    }

    /// A tensor that holds `data` and never changes. It may share the array's memory.
    pub fn constant_tensor(&self, data: &Array) -> Result<Tensor> {
        self.constant_tensor_as(data, data.dtype(), Role::Plain)
    }

    /// A constant tensor for ports of `dtype` and `role`. Floats are converted.
    pub fn constant_tensor_as(&self, data: &Array, dtype: DataType, role: Role) -> Result<Tensor> {
        crate::tensor::check_conversion(data.dtype(), dtype)?;
        let home = self.0.home(&data.ty().with_dtype(dtype), role);
        let buffer = home.constant(data, dtype, role)?;
        Ok(Tensor::new(
            self.clone(),
            buffer,
            &data.ty().with_dtype(dtype),
            role,
            false,
        ))
    }

    /// Times every step that this context runs on the CPU from now on.
    pub fn start_profile(&self) {
        self.cpu().start_profile();
    }

    /// Stops timing, and gives the total for each kind of step, longest first.
    pub fn finish_profile(&self) -> Vec<StepTime> {
        self.cpu().finish_profile()
    }

    /// The CPU backend, which folds constants and keeps the profile.
    pub fn cpu(&self) -> &Cpu {
        &self.0.cpu
    }

    pub(crate) fn optimize(&self, graph: Graph) -> Result<Graph> {
        if !self.options().rewrites {
            return Ok(graph);
        }
        // A matrix that the device can dequantize stays small, and may be multiplied in int8.
        graph.optimize_keeping(self.cpu(), |graph, id| {
            let node = &graph.nodes()[id];
            let is_matrix =
                matches!(node.op, Op::Dequantize(_)) && graph.ty(node.output()).rank() == 2;
            is_matrix
                && self
                    .0
                    .accelerator
                    .as_ref()
                    .is_some_and(|device| device.takes(graph, id).is_ok())
        })
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl std::fmt::Debug for Context {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Context").field(self.options()).finish()
    }
}
