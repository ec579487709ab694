//! The simulated Neural Engine.

mod program;
mod rules;

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use milane_apple::ane::driver::{Blob, DeviceInfo, Driver, Error, Program};

use milane_mil::{self as mil, Text, content_hash};

use crate::eval::constant_bytes;
use crate::machine::Machine;
use crate::parse::{Weights, assemble, text};
use crate::record::Recording;
use crate::{Failure, Fault, Result, Settings, Statistics};
use parking_lot::Mutex;
use program::Loaded;

/// The compiles that one process gets before the compiler fails for good.
const MAX_COMPILES: u64 = 119;
/// The programs that can be loaded at once.
const MAX_LOADED: u64 = 128;
/// The constants that fit a program's address window.
const MAX_CONSTANT_BYTES: u64 = 2 << 30;

/// A simulated Neural Engine. One value stands for one process: it has its own compile budget.
pub struct Ane {
    machine: Arc<Machine>,
    device: DeviceInfo,
    /// The system's cache: hashes of the programs that have compiled.
    compiled: Mutex<HashSet<String>>,
}

impl Ane {
    /// An engine with nothing compiled.
    pub fn new(settings: Settings) -> Self {
        let rules = settings.rules.iter().map(|rule| rule.name());
        let device = DeviceInfo {
            chip: Some(settings.chip),
            architecture: settings.chip.architecture().into(),
            build: ["simulated"]
                .into_iter()
                .chain(rules)
                .collect::<Vec<_>>()
                .join("+"),
            simulated: true,
        };
        Self {
            machine: Machine::new(settings),
            device,
            compiled: Mutex::default(),
        }
    }

    /// What the engine has done so far.
    pub fn statistics(&self) -> Statistics {
        *self.machine.statistics()
    }

    /// Adds a fault, whose occasions count from now.
    pub fn inject(&self, fault: Fault) {
        self.machine.inject(fault);
    }

    fn compile(&self, given: &Text, hash: &str) -> Result<mil::Program, Error> {
        let mut compiled = self.compiled.lock();
        if !compiled.contains(hash) {
            self.machine.statistics().compiles += 1;
            if self.statistics().compiles > MAX_COMPILES {
                let why = format!("a process gets {MAX_COMPILES} compiles");
                return Err(Error::Exhausted(compiler_says("CompilationFailure", &why)));
            }
            if self.machine.suffers(Failure::Compile) {
                return Err(Error::Compile(compiler_says(
                    "CompilationFailure",
                    "injected fault",
                )));
            }
        }
        let program = parse(given)
            .map_err(|why| Error::InvalidProgram(compiler_says("InvalidMILProgram", &why)))?;
        let check = |function| rules::check_function(function, &self.machine.settings);
        program
            .functions()
            .iter()
            .try_for_each(check)
            .map_err(|why| Error::Compile(compiler_says("CompilationFailure", &why)))?;
        compiled.insert(hash.into());
        Ok(program)
    }

    fn check_load(&self, program: &mil::Program) -> Result<(), Error> {
        let failure = |why: &str| format!("Program load failure (0x20004) (simulated: {why})");
        if self.statistics().loaded >= MAX_LOADED {
            return Err(Error::Exhausted(failure(&format!(
                "{MAX_LOADED} programs are loaded"
            ))));
        }
        if program
            .functions()
            .iter()
            .any(|function| constant_bytes(function) > MAX_CONSTANT_BYTES)
        {
            return Err(Error::Load(failure("the constants exceed 2 GiB")));
        }
        match self.machine.suffers(Failure::Load) {
            true => Err(Error::Load(failure("injected fault"))),
            false => Ok(()),
        }
    }
}

impl Driver for Ane {
    fn device(&self) -> &DeviceInfo {
        &self.device
    }

    fn load(&self, text: &str, blobs: &[Blob<'_>]) -> Result<Box<dyn Program>, Error> {
        let weights = blobs
            .iter()
            .map(|blob| (blob.name.into(), Bytes::copy_from_slice(blob.bytes)));
        let given = Text {
            source: text.into(),
            weights: weights.collect(),
        };
        let files = given
            .weights
            .iter()
            .flat_map(|(name, file)| [name.as_bytes(), file]);
        let hash = content_hash([text.as_bytes()].into_iter().chain(files));
        let program = self.compile(&given, &hash)?;
        self.check_load(&program)?;
        let recording = Recording::start(
            &self.machine.settings,
            || hash,
            || (Some(given), program.to_package().ok()),
        );
        let loaded = recording.and_then(|recording| Loaded::new(&self.machine, program, recording));
        Ok(Box::new(loaded.map_err(Error::Load)?))
    }

    fn compiles(&self) -> usize {
        self.statistics().compiles as usize
    }
}

fn parse(given: &Text) -> Result<mil::Program> {
    let mut weights = Weights::default();
    given
        .weights
        .iter()
        .for_each(|(name, file)| weights.insert(name, file.clone()));
    let listings = text::parse(&given.source, &weights)?;
    let functions = listings
        .iter()
        .map(|listing| assemble(listing, &|_| None))
        .collect::<Result<_>>()?;
    mil::Program::new(functions).map_err(|error| error.to_string())
}

/// Apple's message, then the cause, which Apple's compiler keeps to itself.
fn compiler_says(kind: &str, why: &str) -> String {
    format!("ANECCompile() FAILED: {kind} (simulated: {why})")
}
