//! The sizes at which a graph with named dimensions is converted.

use std::collections::BTreeMap;

use crate::{Error, Graph, Result, Sizes};

/// For each named dimension, the sizes that a package takes. The first is the default.
pub type Choices = BTreeMap<String, Vec<usize>>;

/// Core ML's limit on enumerated shapes.
const MAX_COMBINATIONS: usize = 128;

/// Each combination, with a name for its function.
pub(super) fn combinations(choices: &Choices) -> Result<Vec<(String, Sizes)>> {
    let count = choices
        .values()
        .map(Vec::len)
        .fold(1, usize::saturating_mul);
    if !(1..=MAX_COMBINATIONS).contains(&count) {
        return Err(Error::Type(format!(
            "Core ML takes 1 to {MAX_COMBINATIONS} combinations of sizes, not {count}"
        )));
    }
    let mut all = vec![("main".to_owned(), Sizes::new())];
    for (name, sizes) in choices {
        if let Some(at) = (1..sizes.len()).find(|&at| sizes[..at].contains(&sizes[at])) {
            return Err(Error::Type(format!(
                "the dimension {name:?} is given the size {} twice",
                sizes[at]
            )));
        }
        let word = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let with = |(function, known): &(String, Sizes), size| {
            let function = if sizes.len() > 1 {
                format!("{function}_{word}_{size}")
            } else {
                function.clone()
            };
            (
                function,
                known
                    .clone()
                    .into_iter()
                    .chain([(name.clone(), size)])
                    .collect(),
            )
        };
        all = all
            .iter()
            .flat_map(|known| sizes.iter().map(move |&size| with(known, size)))
            .collect();
    }
    Ok(all)
}

/// The named dimensions of a graph's ports, with their bounds.
fn bounds(graph: &Graph) -> BTreeMap<String, usize> {
    let mut bounds = BTreeMap::new();
    for port in graph.inputs().iter().chain(graph.states()) {
        for dim in &graph.ty(port.value).shape {
            dim.visit_names(&mut |name, bound| _ = bounds.insert(name.to_owned(), bound));
        }
    }
    bounds
}

/// `graph` at `sizes`, each of which must be one that it can have.
pub(super) fn bind(graph: &Graph, sizes: &Sizes) -> Result<Graph> {
    let bounds = bounds(graph);
    for (name, size) in sizes {
        let names = || Vec::from_iter(bounds.keys());
        let bound = bounds.get(name).ok_or_else(|| {
            Error::Type(format!(
                "the graph has no dimension {name:?}, only {:?}",
                names()
            ))
        })?;
        if !(1..=*bound).contains(size) {
            return Err(Error::Type(format!(
                "the dimension {name:?} takes sizes from 1 to {bound}, not {size}"
            )));
        }
    }
    graph.bind(sizes)
}

pub(super) fn check_bound(graph: &Graph) -> Result<()> {
    let names = Vec::from_iter(bounds(graph).into_keys());
    names.first().map_or(Ok(()), |first| {
        Err(Error::Type(format!(
            "a package needs a size for each of the dimensions {names:?}, such as --dim {first}=1"
        )))
    })
}
