//! The simulated Core ML.

mod array;
mod rules;
mod session;

use std::fs;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use milane_apple::Surface;
use milane_apple::coreml::driver::{
    Array, ComputeUnits, Driver, Error, Layout, Model, Placement, Processor, Source,
};
use milane_mil::package::{MODEL_PATH, WEIGHTS_PATH};
use milane_mil::{DType, Function, Op, Package, Value};

use crate::machine::Machine;
use crate::{Failure, Result, Settings, Statistics};
pub use session::Session;

/// A simulated Core ML. Whichever processors it is allowed, it computes in IEEE arithmetic.
pub struct CoreMl {
    machine: Arc<Machine>,
}

impl CoreMl {
    /// A Core ML that behaves as `settings` say. Their chip makes no difference.
    pub fn new(settings: Settings) -> Self {
        Self {
            machine: Machine::new(settings),
        }
    }

    /// What it has done so far.
    pub fn statistics(&self) -> Statistics {
        *self.machine.statistics()
    }

    /// Loads every function of `package`, as an app would, to try out one with states.
    pub fn open(&self, package: &Package) -> Result<Session, Error> {
        Session::new(&self.machine, package, false).map_err(|why| Error::Load(simulated(&why)))
    }

    fn unless(&self, failure: Failure) -> Result<()> {
        crate::require!(!self.machine.suffers(failure), "injected fault");
        Ok(())
    }

    /// A compiled model is a checked copy of its package.
    fn copy_checked(&self, package: &Path, compiled: &Path) -> Result<()> {
        self.unless(Failure::Compile)?;
        read_file(package, "Manifest.json")?;
        let package = read_package(package)?;
        session::compile(&package)?;
        package
            .write(compiled)
            .map_err(|error| format!("{}: {error}", compiled.display()))
    }

    fn session(&self, source: Source<'_>, units: ComputeUnits) -> Result<Session> {
        let (package, failure) = match source {
            Source::Compiled(path) => (read_package(path)?, Failure::Load),
            Source::Memory { model, weights } => {
                let [model, weights] = [model, weights].map(Bytes::copy_from_slice);
                (Package { model, weights }, Failure::MemoryLoad)
            }
        };
        self.unless(failure)?;
        if units != ComputeUnits::Cpu {
            self.unless(Failure::AcceleratedLoad)?;
        }
        Session::new(&self.machine, &package, failure == Failure::MemoryLoad)
    }
}

impl Driver for CoreMl {
    fn build(&self) -> &str {
        "simulated"
    }

    fn is_simulated(&self) -> bool {
        true
    }

    fn compile(&self, package: &Path, compiled: &Path) -> Result<(), Error> {
        self.machine.statistics().compiles += 1;
        self.copy_checked(package, compiled)
            .map_err(|why| Error::Compile(simulated(&why)))
    }

    fn load(&self, source: Source<'_>, units: ComputeUnits) -> Result<Box<dyn Model>, Error> {
        let session = self
            .session(source, units)
            .map_err(|why| Error::Load(simulated(&why)))?;
        Ok(Box::new(session))
    }

    fn placement(&self, compiled: &Path, units: ComputeUnits) -> Result<Vec<Placement>, Error> {
        let functions = read_package(compiled).and_then(|package| session::compile(&package));
        let (_, function) = &functions.map_err(|why| Error::Load(simulated(&why)))?[0];
        let place = |value: &Value| {
            let op = value
                .op()
                .filter(|op| !op.is_constant() && !matches!(op, Op::WriteState { .. }))?;
            let processor = match units {
                ComputeUnits::Ane | ComputeUnits::All if suits_engine(function, value, op) => {
                    Processor::Ane
                }
                ComputeUnits::Gpu | ComputeUnits::All => Processor::Gpu,
                _ => Processor::Cpu,
            };
            Some(Placement {
                op: op.name().into(),
                output: value.name.clone(),
                processor,
                cost: None,
            })
        };
        Ok(function.values().iter().filter_map(place).collect())
    }

    fn wrap(&self, memory: &Surface, layout: &Layout) -> Result<Box<dyn Array>, Error> {
        let array =
            array::Array::new(memory, layout).map_err(|why| Error::Array(simulated(&why)))?;
        Ok(Box::new(array))
    }
}

/// The engine has no 32-bit type, and neither indexes nor scans.
fn suits_engine(function: &Function, value: &Value, op: &Op) -> bool {
    let operands = op.operands().into_iter().map(|var| function.value(var));
    let is_narrow = |value: &Value| !matches!(value.ty.dtype, DType::F32 | DType::I32);
    operands.chain([value]).all(is_narrow) && !matches!(op, Op::CumSum { .. })
}

fn read_file(directory: &Path, name: &str) -> Result<Bytes> {
    let path = directory.join(name);
    fs::read(&path)
        .map(Bytes::from)
        .map_err(|error| format!("{}: {error}", path.display()))
}

fn read_package(directory: &Path) -> Result<Package> {
    Ok(Package {
        model: read_file(directory, MODEL_PATH)?,
        weights: read_file(directory, WEIGHTS_PATH)?,
    })
}

fn simulated(why: &str) -> String {
    format!("{why} (simulated)")
}
