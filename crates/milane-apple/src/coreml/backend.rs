//! Core ML as a backend.

use std::collections::VecDeque;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use milane_graph::{
    Accelerator, Backend, Buffer, Counters as Totals, DataType, Error, Graph, NodeId, Op,
    Precision, Reason, Result, Role, Type, Update,
};
use milane_mil::Package;
use milane_mil::lower::{self, Lowered};
use parking_lot::Mutex;

use super::{
    Diagnostics, Faults, Options, Statistics,
    cache::{Cache, Compiled},
    driver::{ComputeUnits, Driver},
    forecast,
    load::{Loaded, Loader, is_safe_in_memory},
    narrow::{self, Widths},
    program::Program,
    statistics::Counters,
    tensor::Tensor,
};
use crate::{
    Surface,
    cache::{cache_directory, named_directory},
};

/// How many of the latest loads are remembered.
const MAX_LOADS: usize = 256;

/// Runs graphs through Core ML. Clones share their statistics.
#[derive(Clone)]
pub struct CoreMl(Arc<Shared>);

struct Shared {
    driver: Arc<dyn Driver>,
    options: Options,
    /// Whether float32 graphs are rewritten in float16.
    narrows: bool,
    cache: Option<Cache>,
    faults: Faults,
    counters: Counters,
    loads: Mutex<VecDeque<Diagnostics>>,
}

impl CoreMl {
    /// A backend over `driver`. It narrows float32 only if `precision` allows float16 or less.
    #[doc(hidden)]
    pub fn new(driver: Arc<dyn Driver>, options: Options, precision: Precision) -> Self {
        // A simulated compile is only a copy, which is not worth the user's disk unasked.
        let usual = || match driver.is_simulated() {
            true => Some(named_directory()?.join("coreml-sim")),
            false => Some(cache_directory()?.join("coreml")),
        };
        let cache = match (&options.compiled, options.cache_bytes) {
            (Some(directory), _) => Some(Cache {
                directory: directory.clone(),
                max_bytes: None,
            }),
            (None, 0) => None,
            (None, bytes) => options.cache.clone().or_else(usual).map(|directory| Cache {
                directory,
                max_bytes: Some(bytes),
            }),
        };
        let narrows = matches!(precision, Precision::F16 | Precision::Int8);
        let faults = if options.avoid_faults {
            Faults::stored(&*driver)
        } else {
            Faults::default()
        };
        Self(Arc::new(Shared {
            driver,
            options,
            narrows,
            cache,
            faults,
            counters: Counters::default(),
            loads: Mutex::default(),
        }))
    }

    /// The processors that models are first loaded for.
    pub fn units(&self) -> ComputeUnits {
        self.0.options.units.unwrap_or_default()
    }

    /// What has been allocated, bound and copied so far.
    pub fn statistics(&self) -> Statistics {
        self.0.counters.with(|counts| *counts)
    }

    /// How each model was loaded, oldest first. The latest 256 are kept.
    pub fn loads(&self) -> Vec<Diagnostics> {
        let loads = self.0.loads.lock();
        loads.iter().cloned().collect()
    }

    /// Core ML itself.
    #[doc(hidden)]
    pub fn driver(&self) -> &dyn Driver {
        &*self.0.driver
    }

    /// A tensor whose dense elements are the first bytes of `memory`.
    pub(crate) fn adopt(&self, memory: &Surface, ty: &Type, role: Role) -> Result<Buffer> {
        let stored = self.stored(ty, role);
        if stored.bytes() > memory.size() {
            return Err(Error::Type(format!(
                "{stored} does not fit {} bytes",
                memory.size()
            )));
        }
        Ok(Box::new(Tensor::over(
            stored,
            memory.clone(),
            self.counters(),
        )))
    }

    /// The type in which a tensor's elements are kept.
    fn stored(&self, ty: &Type, role: Role) -> Type {
        ty.with_dtype(self.stored_dtype(ty.dtype, role))
    }

    fn stored_dtype(&self, dtype: DataType, role: Role) -> DataType {
        match dtype {
            DataType::F32 if self.0.narrows && role != Role::Plain => DataType::F16,
            other => other,
        }
    }

    pub(super) fn options(&self) -> &Options {
        &self.0.options
    }

    pub(super) fn counters(&self) -> &Counters {
        &self.0.counters
    }

    /// Compiles `package` into the `.mlmodelc` at `path`, which does not exist yet.
    #[doc(hidden)]
    pub fn compile_to(&self, package: &Package, path: &Path) -> Result<()> {
        let compiled = Compiled::temporary(self.driver(), package, path.parent().unwrap_or(path));
        let compiled = compiled.map_err(|cause| Error::Operation(cause.to_string()))?;
        fs::rename(compiled.path(), path).map_err(|cause| Error::in_file(path, cause))
    }

    /// Loads a graph that has been lowered already.
    #[doc(hidden)]
    pub fn load(&self, graph: &Graph, lowered: &Lowered) -> Result<Box<dyn milane_graph::Program>> {
        let Shared {
            driver,
            options,
            cache,
            ..
        } = &*self.0;
        let package = milane_mil::Program::from(lowered.function.clone())
            .to_package()
            .map_err(untranslatable)?;
        let may_use_memory = is_safe_in_memory(&lowered.function) && options.compiled.is_none();
        let loader =
            Loader::new(&**driver, &package, cache.as_ref()).preferring_files(options.placement);
        let Loaded {
            model,
            compiled,
            mut diagnostics,
        } = loader
            .load(self.units(), may_use_memory)
            .map_err(|attempts| {
                let lines: String = attempts
                    .iter()
                    .map(|attempt| format!("\n  {attempt}"))
                    .collect();
                Error::Operation(format!("the model did not load by any route:{lines}"))
            })?;
        if let (Some(directory), None) = (&options.compiled, &diagnostics.path) {
            let cause = diagnostics
                .failed
                .first()
                .map_or("another process is writing there", |attempt| &attempt.error);
            return Err(Error::in_file(
                directory,
                format!("cannot keep the compiled model: {cause}"),
            ));
        }
        if let Some(compiled) = compiled.as_ref().filter(|_| options.placement) {
            match driver.placement(&compiled.path(), diagnostics.units) {
                Ok(placement) => {
                    diagnostics.placement = forecast::by_node(graph, &lowered.function, placement)
                }
                Err(error) => log::warn!("Core ML gave no placement: {error}"),
            }
        }
        self.remember(diagnostics);
        Ok(Box::new(Program::new(
            self.clone(),
            lowered,
            model,
            compiled,
        )?))
    }

    /// Tells why a node of `graph` must not run on Core ML.
    fn judge(&self, graph: &Graph) -> impl Fn(NodeId) -> Option<Reason> {
        let inexact = lower::refusals(graph);
        move |id| match self
            .0
            .faults
            .includes(graph.nodes()[id].op.name(), self.units())
        {
            true => Some("`milane doctor` saw this system's Core ML get it wrong".into()),
            false => inexact(id),
        }
    }

    fn remember(&self, diagnostics: Diagnostics) {
        let level = if diagnostics.failed.is_empty() {
            log::Level::Debug
        } else {
            log::Level::Warn
        };
        log::log!(level, "{diagnostics}");
        self.counters().with(|counts| counts.loads += 1);
        let mut loads = self.0.loads.lock();
        if loads.len() == MAX_LOADS {
            loads.pop_front();
        }
        loads.push_back(diagnostics);
    }
}

fn untranslatable(cause: impl std::fmt::Display) -> Error {
    Error::NotSupported(format!("the graph has no Core ML form: {cause}"))
}

impl Backend for CoreMl {
    fn takes(&self, graph: &Graph, node: NodeId) -> Result<(), Reason> {
        self.judge(graph)(node).map_or(Ok(()), Err)
    }

    fn alloc(&self, ty: &Type, role: Role) -> Result<Buffer> {
        Ok(Box::new(Tensor::new(
            self.stored(ty, role),
            role,
            self.counters(),
        )?))
    }

    fn compile(&self, graph: &Graph) -> Result<Box<dyn milane_graph::Program>> {
        let port = |dtype, role| self.stored_dtype(dtype, role);
        let widths = Widths {
            half: true,
            int32: false,
            half_states: false,
            port: &port,
        };
        let narrowed = self
            .0
            .narrows
            .then(|| narrow::retype(&narrow::rescale(graph)?, widths))
            .transpose()?;
        let graph = narrowed.as_ref().unwrap_or(graph);
        let options = lower::Options {
            function: "main".into(),
            stay_half: self.0.narrows,
        };
        self.load(
            graph,
            &lower::lower(graph, &options).map_err(untranslatable)?,
        )
    }
}

impl Accelerator for CoreMl {
    fn holds(&self, ty: &Type, _role: Role) -> bool {
        matches!(ty.dtype, DataType::F32 | DataType::F16 | DataType::I32)
    }

    fn refusals(&self, graph: &Graph) -> Vec<Option<Reason>> {
        (0..graph.nodes().len()).map(self.judge(graph)).collect()
    }

    /// The host stores a cache's new rows. So that it need not do so between two layers, whatever
    /// reads the cache afterwards reads a copy with those rows scattered in.
    fn prepare(&self, graph: &Graph) -> Result<Graph> {
        let readers = graph.readers();
        graph.rewrite(|site| {
            let readers = &readers[site.node.output().index()];
            let is_last = readers
                .iter()
                .all(|&reader| !matches!(graph.nodes()[reader].op, Op::Update(_)));
            if site.node.op != Update::SetRows.into()
                || !is_last
                || readers.is_empty()
                || site.input(1).ty().count() == 0
            {
                return Ok(None);
            }
            let [cache, value, rows] = [0, 1, 2].map(|slot| site.input(slot));
            let count = rows.ty().count();
            let width = value.ty().count() / count;
            let flat = cache.reshape([cache.ty().count() / width, width])?;
            let scattered =
                flat.scatter_nd(rows.reshape([count, 1])?, value.reshape([count, width])?)?;
            let result = scattered.reshape(cache.dims())?;
            cache.update_rows(Update::SetRows, value, rows)?;
            Ok(Some(vec![result]))
        })
    }

    fn counters(&self) -> Totals {
        let statistics = self.statistics();
        Totals {
            dispatches: statistics.predictions,
            compiles: statistics.loads,
            host_bytes: statistics.host_bytes + statistics.bytes_copied,
            ..Totals::default()
        }
    }
}

impl std::fmt::Debug for CoreMl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("CoreMl").field(self.options()).finish()
    }
}
