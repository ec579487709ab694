//! The sizes at which a graph with named dimensions is converted.

use std::collections::BTreeMap;

use crate::{Error, Graph, Result, Sizes};

/// For each named dimension, the sizes that a package takes. The first is the default.
pub type Choices = BTreeMap<String, Vec<usize>>;

/// Core ML's limit on enumerated shapes.
const MAX_COMBINATIONS: usize = 128;

/// Each combination, with a name for its function.
pub(super) fn combinations(graph: &Graph, choices: &Choices) -> Result<Vec<(String, Sizes)>> {
    check(graph, choices)?;
    let mut all = vec![("main".to_owned(), Sizes::new())];
    for (name, sizes) in choices {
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

fn check(graph: &Graph, choices: &Choices) -> Result<()> {
    let mut bounds = BTreeMap::new();
    for port in graph.inputs().iter().chain(graph.states()) {
        for dim in &graph.ty(port.value).shape {
            dim.visit_names(&mut |name, bound| _ = bounds.insert(name.to_owned(), bound));
        }
    }
    let refuse = |cause| Err(Error::Type(cause));
    for (name, sizes) in choices {
        let Some(&bound) = bounds.get(name) else {
            return refuse(format!(
                "the graph has no dimension {name:?}; it has {:?}",
                Vec::from_iter(bounds.keys())
            ));
        };
        if let Some(size) = sizes.iter().find(|size| !(1..=bound).contains(size)) {
            return refuse(format!(
                "the dimension {name:?} takes sizes from 1 to {bound}, not {size}"
            ));
        }
        if let Some(at) =
            (1..sizes.len().min(MAX_COMBINATIONS)).find(|&at| sizes[..at].contains(&sizes[at]))
        {
            return refuse(format!(
                "the dimension {name:?} is given the size {} twice",
                sizes[at]
            ));
        }
    }
    let unbound: Vec<_> = bounds
        .keys()
        .filter(|name| choices.get(*name).is_none_or(Vec::is_empty))
        .collect();
    if let Some(first) = unbound.first() {
        return refuse(format!(
            "a package needs a size for each of the dimensions {unbound:?}, such as --dim {first}=1"
        ));
    }
    match choices
        .values()
        .map(Vec::len)
        .fold(1, usize::saturating_mul)
    {
        ..=MAX_COMBINATIONS => Ok(()),
        count => refuse(format!(
            "Core ML takes {MAX_COMBINATIONS} combinations of sizes, not {count}"
        )),
    }
}
