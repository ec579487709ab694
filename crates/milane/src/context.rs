//! A device, and the tensors and executables made on it.

use std::sync::Arc;

use milane_cpu::{Cpu, StepTime};
use milane_graph::Backend;

use crate::{
    Array, DataType, Device, Error, Executable, Graph, Options, Result, Role, Tensor, Type,
};

/// WebNN's `MLContext`. Clones share the device.
#[derive(Clone)]
pub struct Context(Arc<Devices>);

struct Devices {
    options: Options,
    cpu: Cpu,
}

impl Context {
    /// Opens a device, or says why it cannot.
    pub fn new(options: impl Into<Options>) -> Result<Self> {
        let mut options = options.into();
        if !matches!(options.device, Device::Auto | Device::Cpu) {
            return Err(Error::NotSupported(format!(
                "this build has no {} device",
                options.device
            )));
        }
        let cpu = Cpu::new(milane_cpu::Options {
            threads: options.threads,
            precision: options.precision,
        })?;
        (options.device, options.threads) = (Device::Cpu, cpu.threads());
        Ok(Self(Arc::new(Devices { options, cpu })))
    }

    /// The settings in force, with the device and the thread count resolved.
    pub fn options(&self) -> &Options {
        &self.0.options
    }

    /// Whether this machine's CPU multiplies bfloat16 faster than float32.
    pub fn cpu_has_fast_bf16() -> bool {
        Cpu::has_fast_bf16()
    }

    /// Compiles a graph. One with named dimensions is compiled for each shape on first use.
    pub fn build(&self, graph: &Graph) -> Result<Executable> {
        Executable::new(self.clone(), graph)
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
            self.backend().alloc(&ty, role)?,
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
        let buffer = self.backend().constant(data, dtype, role)?;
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
        if self.options().rewrites {
            graph.optimize(self.cpu())
        } else {
            Ok(graph)
        }
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &self.0.cpu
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
