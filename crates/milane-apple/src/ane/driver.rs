//! What the backend needs from a Neural Engine, real or simulated: only bytes and surfaces pass.

use serde::{Deserialize, Serialize};

use crate::{Chip, Surface};

/// The most inputs, and the most outputs, that one request can bind.
pub const MAX_PORTS: usize = 255;

/// A Neural Engine.
pub trait Driver: Send + Sync {
    /// Which engine this is.
    fn device(&self) -> &DeviceInfo;

    /// Compiles MIL `text`, unless the system holds the result already, and loads it.
    fn load(&self, text: &str, blobs: &[Blob<'_>]) -> Result<Box<dyn Program>, Error>;

    /// How many compiles this driver has started, failed ones included.
    fn compiles(&self) -> usize;
}

/// A loaded program. It is unloaded once it and all its requests are dropped.
pub trait Program: Send + Sync {
    /// The names and layouts that the system reports.
    fn interface(&self) -> &Interface;

    /// Ties surfaces to ports, for any number of evaluations. Make `bindings` with
    /// [`Interface::bind`].
    fn request(&self, bindings: Bindings) -> Result<Box<dyn Request>, Error>;
}

/// One function of a program, with its surfaces.
pub trait Request: Send + Sync {
    /// Runs the function, and returns when its outputs are complete. The calling thread must hold
    /// no guard on any of the surfaces.
    fn evaluate(&self) -> Result<(), Error>;
}

/// The identity of an engine. Probe results hold for one identity only.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceInfo {
    /// The generation, when the architecture is one that we know.
    pub chip: Option<Chip>,
    /// The system's name for the architecture, such as `h16g`.
    pub architecture: String,
    /// The system's build, such as `Version 15.5 (Build 24F74)`.
    pub build: String,
    /// Whether this is the simulator.
    pub simulated: bool,
}

/// A weight file, which MIL text names as `@model_path/weights/<name>`.
#[derive(Clone, Copy, Debug)]
pub struct Blob<'a> {
    /// The file's name, with no directory. The system caches programs by their text, so different
    /// bytes need different names.
    pub name: &'a str,
    /// The whole file, headers included.
    pub bytes: &'a [u8],
}

/// The ports and functions of a loaded program. A list is empty when the system does not report it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    /// The inputs of all functions. A symbol's position is its index in a request.
    pub inputs: Vec<Symbol>,
    /// The outputs of all functions, likewise.
    pub outputs: Vec<Symbol>,
    /// The functions.
    pub procedures: Vec<Procedure>,
}

/// A port of a loaded program.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Symbol {
    /// The port's name in the MIL text.
    pub name: String,
    /// Its layout, when reported.
    pub strides: Option<Strides>,
}

/// The distances in bytes between neighbours along the outer axes of an `[N, C, H, W]` port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strides {
    /// Along `N`.
    pub batch: usize,
    /// Along `C`.
    pub plane: usize,
    /// Along `H`.
    pub row: usize,
}

/// A function of a loaded program.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Procedure {
    /// The function's name in the MIL text.
    pub name: String,
    /// Its index in a request.
    pub index: usize,
    /// Its inputs, as positions in [`Interface::inputs`].
    pub inputs: Vec<usize>,
    /// Its outputs, as positions in [`Interface::outputs`].
    pub outputs: Vec<usize>,
}

/// The surfaces of a request, each with the index of its port.
#[derive(Clone, Debug)]
pub struct Bindings {
    /// The index of the function.
    pub procedure: usize,
    /// What the function reads.
    pub inputs: Vec<(usize, Surface)>,
    /// What it writes.
    pub outputs: Vec<(usize, Surface)>,
}

impl Interface {
    /// Finds the index of each named port of `function`.
    ///
    /// Where the system reports no names, ports count in the order of their sorted names, and only
    /// `main` can be called.
    pub fn bind(
        &self,
        function: &str,
        inputs: &[(&str, &Surface)],
        outputs: &[(&str, &Surface)],
    ) -> Result<Bindings, Error> {
        let procedure = self.procedures.iter().find(|p| p.name == function);
        if procedure.is_none() && (function != "main" || self.procedures.len() > 1) {
            return Err(Error::Binding(format!(
                "the program has no function {function:?}"
            )));
        }
        let bindings = Bindings {
            procedure: procedure.map_or(0, |p| p.index),
            inputs: index_ports("input", &self.inputs, procedure.map(|p| &*p.inputs), inputs)?,
            outputs: index_ports(
                "output",
                &self.outputs,
                procedure.map(|p| &*p.outputs),
                outputs,
            )?,
        };
        bindings.validate()?;
        Ok(bindings)
    }
}

fn index_ports(
    kind: &str,
    symbols: &[Symbol],
    owned: Option<&[usize]>,
    given: &[(&str, &Surface)],
) -> Result<Vec<(usize, Surface)>, Error> {
    let mut given = given.to_vec();
    given.sort_by_key(|&(name, _)| name);
    if symbols.is_empty() {
        return Ok(given
            .into_iter()
            .map(|(_, surface)| surface.clone())
            .enumerate()
            .collect());
    }
    let mut ports: Vec<(&str, usize)> = (symbols.iter().enumerate())
        .filter(|(index, _)| owned.is_none_or(|owned| owned.contains(index)))
        .map(|(index, symbol)| (symbol.name.as_str(), index))
        .collect();
    ports.sort_unstable();
    let wanted: Vec<&str> = ports.iter().map(|port| port.0).collect();
    let names: Vec<&str> = given.iter().map(|port| port.0).collect();
    if wanted != names {
        return Err(Error::Binding(format!(
            "the program's {kind}s are {wanted:?}, not {names:?}"
        )));
    }
    let mut bound: Vec<_> = (ports.iter().zip(given))
        .map(|(&(_, index), (_, surface))| (index, surface.clone()))
        .collect();
    bound.sort_by_key(|port| port.0);
    Ok(bound)
}

impl Bindings {
    /// Checks the system's limits on a request, and that no output is bound twice or also read.
    pub fn validate(&self) -> Result<(), Error> {
        for (kind, ports) in [("inputs", &self.inputs), ("outputs", &self.outputs)] {
            if !(1..=MAX_PORTS).contains(&ports.len()) || ports.iter().any(|p| p.0 >= MAX_PORTS) {
                let count = ports.len();
                return Err(Error::Binding(format!(
                    "a request takes 1 to {MAX_PORTS} {kind}, indexed from 0; this one has {count}"
                )));
            }
        }
        for (position, (index, surface)) in self.outputs.iter().enumerate() {
            let mut others = self.inputs.iter().chain(&self.outputs[..position]);
            if others.any(|(_, other)| other == surface) {
                return Err(Error::Binding(format!(
                    "the surface of output {index} is also bound to another port"
                )));
            }
        }
        Ok(())
    }
}

/// Why the Neural Engine did not do what was asked. Each message carries the system's own text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// There is no engine, or its private interface is not the one that we know.
    #[error("the Neural Engine is unavailable: {0}")]
    Unavailable(String),
    /// The MIL text or a blob is malformed.
    #[error("the Neural Engine's compiler found the program invalid: {0}")]
    InvalidProgram(String),
    /// The program is valid, but could not be compiled for this engine.
    #[error("the Neural Engine's compiler failed: {0}")]
    Compile(String),
    /// The compiled program could not be loaded.
    #[error("the Neural Engine could not load the program: {0}")]
    Load(String),
    /// The surfaces do not match the ports.
    #[error("cannot bind surfaces to the Neural Engine program: {0}")]
    Binding(String),
    /// An evaluation failed, and its outputs must not be used.
    #[error("the Neural Engine failed to run the program: {0}")]
    Evaluate(String),
    /// The device's memory, or the process's budget of programs, is used up.
    #[error("the Neural Engine is out of resources: {0}")]
    Exhausted(String),
}
