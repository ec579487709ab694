//! Graphs as Core ML packages, made on any system.
//!
//! ```
//! use milane::convert::Conversion;
//! use milane::{Builder, Context, Device, Precision, Type};
//!
//! let builder = Builder::new();
//! let x = builder.input("x", Type::f32([1, 64]))?;
//! let graph = builder.build([("y", x.softmax(1)?)])?;
//!
//! let context = Context::new(Device::Cpu)?;
//! let conversion = Conversion::new(&context, &graph, &Default::default(), Precision::F16)?;
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("softmax.mlpackage");
//! conversion.write(&path)?;
//! # Ok::<(), milane::Error>(())
//! ```

mod compare;
mod overflow;
mod report;
mod sizes;

use std::fs;
use std::path::Path;

use milane_apple::coreml::narrow::{self, Widths};
use milane_mil::lower::{self, Lowered};
use milane_mil::{Function, Package, Program};

pub use self::report::{Comparison, Feature, Miss, OutputError, Signature};
pub use self::sizes::Choices;
use crate::{Context, DataType, Error, Graph, Precision, Result, Role, Sizes};

/// The most ops that a refusal lists.
const MAX_REFUSALS: usize = 10;

/// An ML Program for macOS 15 and iOS 18, ready to be checked and written.
pub struct Conversion {
    variants: Vec<Variant>,
    package: Package,
    /// Whether the variants are the sizes of one function.
    is_flexible: bool,
}

/// One static graph, at each stage.
struct Variant {
    declared: Graph,
    /// In float32 still, but spelled as the package computes it. `None` if nothing is narrowed.
    rescaled: Option<Graph>,
    typed: Graph,
    lowered: Lowered,
}

impl Conversion {
    /// Converts `graph` at each combination of `sizes`, which must give every named dimension.
    ///
    /// Several sizes make one function with enumerated shapes where only shapes differ, and
    /// otherwise a function for each. Ports keep their types, but for integers, which become
    /// int32. `context` folds the constants.
    pub fn new(
        context: &Context,
        graph: &Graph,
        sizes: &Choices,
        precision: Precision,
    ) -> Result<Self> {
        Self::at_sizes(context, |sizes| sizes::bind(graph, sizes), sizes, precision)
    }

    /// [`Self::new`] for a graph that `make` builds anew for each combination of sizes.
    pub fn at_sizes(
        context: &Context,
        make: impl Fn(&Sizes) -> Result<Graph>,
        sizes: &Choices,
        precision: Precision,
    ) -> Result<Self> {
        let mut named = Vec::new();
        for (name, sizes) in sizes::combinations(sizes)? {
            let graph = make(&sizes)?;
            sizes::check_bound(&graph)?;
            named.push((
                name,
                Variant::new("main", graph.optimize(context.cpu())?, precision)?,
            ));
        }
        let (names, mut variants): (Vec<_>, Vec<_>) = named.into_iter().unzip();
        if variants.len() > 1 {
            if let Ok(package) = Package::flexible(&functions(&variants)) {
                return Ok(Self {
                    variants,
                    package,
                    is_flexible: true,
                });
            }
            for (variant, name) in variants.iter_mut().zip(names) {
                variant.lowered = lowered(&name, &variant.typed, variant.rescaled.is_some())?;
            }
        }
        Self::of(variants)
    }

    /// A function for each static graph, as it is. They share equal weights and states of one
    /// name, and the first is the default. States become float16.
    pub fn of_functions(graphs: &[(&str, &Graph)], precision: Precision) -> Result<Self> {
        let variants = graphs
            .iter()
            .map(|&(name, graph)| Variant::new(name, graph.clone(), precision));
        Self::of(variants.collect::<Result<_>>()?)
    }

    fn of(variants: Vec<Variant>) -> Result<Self> {
        let package = Program::new(functions(&variants))
            .and_then(|program| program.to_package())
            .map_err(unconvertible)?;
        Ok(Self {
            variants,
            package,
            is_flexible: false,
        })
    }

    /// The graph behind each function, or behind each size of a flexible one.
    pub fn graphs(&self) -> impl Iterator<Item = &Graph> {
        self.variants.iter().map(|variant| &variant.declared)
    }

    /// The ports of each function, or of each size of a flexible one.
    pub fn signatures(&self) -> Vec<Signature> {
        self.variants
            .iter()
            .map(|variant| Signature::of(&variant.typed, &variant.lowered))
            .collect()
    }

    /// Whether the package has one function that takes each of the sizes.
    pub fn is_flexible(&self) -> bool {
        self.is_flexible
    }

    /// The size of the model and its weights.
    pub fn bytes(&self) -> usize {
        self.package.model.len() + self.package.weights.len()
    }

    /// Checks that `path` could take a package. Only with `replace` may one be there already, and
    /// nothing else ever may.
    pub fn check_destination(path: &Path, replace: bool) -> Result<()> {
        let cause = if path
            .extension()
            .is_none_or(|extension| extension != "mlpackage")
        {
            "Core ML reads only a package whose name ends in .mlpackage"
        } else if path.symlink_metadata().is_err() {
            return Ok(());
        } else if !path.join("Manifest.json").is_file() {
            "exists, and is not a package; choose another --out"
        } else if !replace {
            "exists; choose another --out, or replace it with --force"
        } else {
            return Ok(());
        };
        Err(Error::in_file(path, cause))
    }

    /// Writes the `.mlpackage`, which appears whole or not at all. It replaces an earlier package.
    pub fn write(&self, path: &Path) -> Result<()> {
        Self::check_destination(path, true)?;
        replace_folder(path, |fresh| {
            self.package
                .write(fresh)
                .map_err(|cause| Error::in_file(path, cause))
        })
    }

    /// Has the Core ML of `context` compile the package to `path`, an `.mlmodelc`. It replaces an
    /// earlier one.
    pub fn compile(&self, context: &Context, path: &Path) -> Result<()> {
        if path
            .extension()
            .is_none_or(|extension| extension != "mlmodelc")
        {
            return Err(Error::in_file(
                path,
                "a compiled model's name ends in .mlmodelc",
            ));
        }
        replace_folder(path, |fresh| {
            compare::backend(context)?.compile_to(&self.package, fresh)
        })
    }
}

/// Lets `make` create a folder beside `path`, and then puts that in its place.
fn replace_folder(path: &Path, make: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let failed = |cause| Error::in_file(path, cause);
    let parent = std::path::absolute(path)
        .map_err(failed)?
        .with_file_name("");
    fs::create_dir_all(&parent).map_err(failed)?;
    let scratch = tempfile::tempdir_in(parent).map_err(failed)?;
    let (fresh, old) = (scratch.path().join("fresh"), scratch.path().join("old"));
    make(&fresh)?;
    if path.exists() {
        fs::rename(path, old).map_err(failed)?;
    }
    fs::rename(fresh, path).map_err(failed)
}

impl Variant {
    fn new(name: &str, declared: Graph, precision: Precision) -> Result<Self> {
        let half = match precision {
            Precision::F16 => true,
            Precision::F32 => false,
            _ => {
                return Err(Error::NotSupported(format!(
                    "a package computes in f16 or f32, not in {precision}"
                )));
            }
        };
        let rescaled = half.then(|| narrow::rescale(&declared)).transpose()?;
        let port = |dtype, _: Role| {
            if dtype == DataType::I64 {
                DataType::I32
            } else {
                dtype
            }
        };
        let widths = Widths {
            half,
            int32: true,
            half_states: true,
            port: &port,
        };
        let typed = narrow::retype(rescaled.as_ref().unwrap_or(&declared), widths)?;
        check_support(&typed)?;
        Ok(Self {
            lowered: lowered(name, &typed, half)?,
            declared,
            rescaled,
            typed,
        })
    }
}

fn lowered(name: &str, graph: &Graph, stay_half: bool) -> Result<Lowered> {
    lower::lower(
        graph,
        &lower::Options {
            function: name.into(),
            stay_half,
        },
    )
    .map_err(unconvertible)
}

fn functions(variants: &[Variant]) -> Vec<Function> {
    variants
        .iter()
        .map(|variant| variant.lowered.function.clone())
        .collect()
}

fn check_support(graph: &Graph) -> Result<()> {
    let cause = lower::refusals(graph);
    let refusal = |(id, node)| Some(format!("\n  {node}: {}", cause(id)?));
    let refusals: Vec<_> = graph
        .nodes()
        .iter()
        .enumerate()
        .filter_map(refusal)
        .collect();
    if refusals.is_empty() {
        return Ok(());
    }
    let (shown, rest) = refusals.split_at(refusals.len().min(MAX_REFUSALS));
    let more = if rest.is_empty() {
        String::new()
    } else {
        format!("\n  and {} more", rest.len())
    };
    Err(Error::NotSupported(format!(
        "Core ML cannot compute these ops exactly, and a package has no CPU backend to leave them to:{}{more}",
        shown.concat()
    )))
}

fn unconvertible(cause: milane_mil::Error) -> Error {
    Error::NotSupported(format!("the graph has no Core ML form: {cause}"))
}

impl std::fmt::Debug for Conversion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Conversion")
            .field(&self.signatures())
            .finish()
    }
}
