//! MIL names for a graph's ports, whose own names may be any text.

use std::collections::HashSet;

use crate::is_legal_name;

/// A distinct legal name for each of `wanted`. A legal one is kept, the first time that it occurs.
pub(super) fn legal_names<'a>(wanted: impl Iterator<Item = &'a str>) -> Vec<String> {
    let wanted: Vec<_> = wanted.collect();
    let mut taken = HashSet::new();
    let kept: Vec<bool> = wanted
        .iter()
        .map(|&name| is_legal_name(name) && taken.insert(name.to_owned()))
        .collect();
    let rename = |(position, (name, is_kept)): (usize, (&str, bool))| {
        if is_kept {
            return name.to_owned();
        }
        let mut name = cleaned(name);
        while !taken.insert(name.clone()) {
            name = format!("{name}_{position}");
        }
        name
    };
    wanted
        .into_iter()
        .zip(kept)
        .enumerate()
        .map(rename)
        .collect()
}

fn cleaned(name: &str) -> String {
    let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    if is_legal_name(&name) {
        name
    } else {
        format!("_{name}")
    }
}
