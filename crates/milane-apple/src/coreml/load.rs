//! From a package to a loaded model: the routes, in the order in which they are tried.

use std::{env, fmt, path::PathBuf};

use milane_mil::{Binary, DType, Function, Op, Package, content_hash};
use serde::Serialize;

use super::{
    cache::{self, Cache, Compiled},
    driver::{ComputeUnits, Driver, Model, Source},
    forecast::{self, Forecast},
};

/// How a model reached Core ML.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Route {
    /// Found in the cache, already compiled.
    Cached,
    /// Compiled from a file, into the cache.
    Compiled,
    /// Compiled from a file, into a directory that is deleted afterwards.
    Temporary,
    /// From an asset in memory.
    Memory,
}

/// An attempt to load a model that failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Attempt {
    /// The processors that it allowed.
    pub units: ComputeUnits,
    /// The route that it took.
    pub route: Route,
    /// What went wrong, in Core ML's words.
    pub error: String,
}

/// How a model was loaded.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Diagnostics {
    /// Whether Core ML was simulated.
    pub simulated: bool,
    /// The processors that were asked for.
    pub requested: ComputeUnits,
    /// The processors with which it loaded.
    pub units: ComputeUnits,
    /// The route by which it loaded.
    pub route: Route,
    /// The `.mlmodelc`, if it stays on disk.
    pub path: Option<PathBuf>,
    /// Every earlier attempt.
    pub failed: Vec<Attempt>,
    /// Core ML's forecast for each op, if that was asked for and the route has one.
    pub placement: Vec<Forecast>,
}

pub(super) struct Loaded {
    pub(super) model: Box<dyn Model>,
    pub(super) compiled: Option<Compiled>,
    pub(super) diagnostics: Diagnostics,
}

/// Whether `function` computes the same from memory as from a file.
pub(super) fn is_safe_in_memory(function: &Function) -> bool {
    !function.values().iter().any(|value| match value.op() {
        Some(Op::Binary {
            kind: Binary::Mul | Binary::Sub,
            ..
        }) => value.ty.dtype == DType::I32,
        Some(Op::Gather { indices, .. }) => function.value(*indices).ty.rank() == 0,
        _ => false,
    })
}

pub(super) struct Loader<'a> {
    driver: &'a dyn Driver,
    package: &'a Package,
    /// The cache, while it can be written, and the package's name in it.
    cache: Option<(&'a Cache, String)>,
    /// The compiled model and its origin, kept from one attempt to the next.
    compiled: Option<(Compiled, Route)>,
    compile_failed: bool,
    prefers_files: bool,
    failed: Vec<Attempt>,
}

impl<'a> Loader<'a> {
    pub(super) fn new(
        driver: &'a dyn Driver,
        package: &'a Package,
        cache: Option<&'a Cache>,
    ) -> Self {
        let name = || {
            content_hash([
                cache::VERSION.as_bytes(),
                &package.model[..],
                &package.weights,
                driver.build().as_bytes(),
            ])
        };
        let cache = cache.map(|cache| (cache, name()));
        Loader {
            driver,
            package,
            cache,
            compiled: None,
            compile_failed: false,
            prefers_files: false,
            failed: Vec::new(),
        }
    }

    /// Puts the file route first even with no cache, since only that one has a placement.
    pub(super) fn preferring_files(self, prefers_files: bool) -> Self {
        Loader {
            prefers_files,
            ..self
        }
    }

    /// Tries both routes with the `requested` processors, and then with the CPU alone. The file
    /// route comes first unless there is no cache to write to.
    pub(super) fn load(
        mut self,
        requested: ComputeUnits,
        memory_is_safe: bool,
    ) -> Result<Loaded, Vec<Attempt>> {
        self.open_cache(requested);
        let mut routes = vec![Self::by_file as fn(&mut Self, _) -> _];
        if memory_is_safe {
            routes.insert(
                usize::from(self.cache.is_some() || self.prefers_files),
                Self::by_memory,
            );
        }
        let fallback = (requested != ComputeUnits::Cpu).then_some(ComputeUnits::Cpu);
        for units in [requested].into_iter().chain(fallback) {
            if let Some((model, route)) = routes.iter().find_map(|route| route(&mut self, units)) {
                let compiled = self
                    .compiled
                    .map(|compiled| compiled.0)
                    .filter(|_| route != Route::Memory);
                let path = compiled
                    .as_ref()
                    .filter(|_| route != Route::Temporary)
                    .map(Compiled::path);
                let diagnostics = Diagnostics {
                    simulated: self.driver.is_simulated(),
                    requested,
                    units,
                    route,
                    path,
                    failed: self.failed,
                    placement: Vec::new(),
                };
                return Ok(Loaded {
                    model,
                    compiled,
                    diagnostics,
                });
            }
        }
        if let (Some((cache, _)), Some((compiled, _))) = (self.cache, self.compiled) {
            cache.discard(compiled);
        }
        Err(self.failed)
    }

    fn open_cache(&mut self, units: ComputeUnits) {
        let Some((cache, name)) = &self.cache else {
            return;
        };
        if let Some(compiled) = cache.find(name) {
            self.compiled = Some((compiled, Route::Cached));
            return;
        }
        let result = cache.insert(self.driver, self.package, name);
        self.keep(result, units, Route::Compiled);
    }

    fn keep(&mut self, result: Result<Compiled, cache::Error>, units: ComputeUnits, route: Route) {
        match &result {
            Err(cache::Error::Unwritable(..)) if route == Route::Compiled => self.cache = None,
            Err(_) => self.compile_failed = true,
            Ok(_) => {}
        }
        self.compiled = self
            .note(result, units, route)
            .map(|compiled| (compiled, route));
    }

    fn by_file(&mut self, units: ComputeUnits) -> Option<(Box<dyn Model>, Route)> {
        if self.compiled.is_none() && !self.compile_failed {
            let result = Compiled::temporary(self.driver, self.package, &env::temp_dir());
            self.keep(result, units, Route::Temporary);
        }
        let (path, route) = self
            .compiled
            .as_ref()
            .map(|(compiled, route)| (compiled.path(), *route))?;
        let result = self.driver.load(Source::Compiled(&path), units);
        if let Some(model) = self.note(result, units, route) {
            return Some((model, route));
        }
        // An old entry may be damaged, so it is compiled once more.
        let (cache, name) = self.cache.clone()?;
        cache.discard(
            self.compiled
                .take_if(|compiled| compiled.1 == Route::Cached)?
                .0,
        );
        let result = cache.insert(self.driver, self.package, &name);
        self.keep(result, units, Route::Compiled);
        self.by_file(units)
    }

    fn by_memory(&mut self, units: ComputeUnits) -> Option<(Box<dyn Model>, Route)> {
        let source = Source::Memory {
            model: &self.package.model,
            weights: &self.package.weights,
        };
        let result = self.driver.load(source, units);
        Some((self.note(result, units, Route::Memory)?, Route::Memory))
    }

    fn note<T>(
        &mut self,
        result: Result<T, impl ToString>,
        units: ComputeUnits,
        route: Route,
    ) -> Option<T> {
        result
            .map_err(|error| {
                self.failed.push(Attempt {
                    units,
                    route,
                    error: error.to_string(),
                })
            })
            .ok()
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Route::Cached => "compiled earlier",
            Route::Compiled => "newly compiled",
            Route::Temporary => "from a temporary file",
            Route::Memory => "from memory",
        })
    }
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}: {}", self.units, self.route, self.error)
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let simulated = if self.simulated { " (simulated)" } else { "" };
        write!(
            f,
            "Core ML{simulated}: loaded for {}, {}",
            self.units, self.route
        )?;
        if let Some(path) = &self.path {
            write!(f, " ({})", path.display())?;
        }
        if self.units != self.requested {
            write!(f, ", though {} was asked for", self.requested)?;
        }
        self.failed
            .iter()
            .try_for_each(|attempt| write!(f, "\n  failed before: {attempt}"))?;
        forecast::summarize(&self.placement, f)
    }
}
