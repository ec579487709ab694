//! Runs WebNN's test vectors from Web Platform Tests, as JSON files.
//!
//! A file is a list of cases. A *conformance* case computes a graph, and a *validation* case makes
//! one builder call. `docs/graphs.md` gives the format.

mod computation;
mod html;
mod report;
mod tensor;
mod validation;

use std::fs;
use std::path::{Path, PathBuf};

use milane::{Context, Error, Result};
use serde::Deserialize;
use serde_json::Value;

use computation::Computation;
pub use report::{Counts, Outcome, Report, Run, Status};
use validation::Validation;

/// Which cases run, and what is kept of them.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Only cases whose `file: name` holds one of these texts, in any case; all if there is none.
    pub filters: Vec<String>,
    /// Cases whose `file: name` holds one of these texts are counted as skipped.
    pub skips: Vec<String>,
    /// A folder that gets each conformance case's graph, as `FILE-NUMBER.milane`.
    pub keep: Option<PathBuf>,
}

struct Case {
    /// The file's name without `.json`.
    file: String,
    /// Its place in the file, from 1.
    number: usize,
    name: String,
    required: bool,
    kind: Kind,
}

enum Kind {
    Computation(Computation),
    Validation(Validation),
}

/// Runs the cases at `path` on each context. `path` is one file, or a folder whose own `.json`
/// files and those of its folder `validation` are read.
pub fn run(path: &Path, contexts: &[Context], options: &Options) -> Result<Report> {
    let mut cases = Vec::new();
    for file in files(path)? {
        cases.extend(read(&file).map_err(|cause| Error::in_file(&file, cause))?);
    }
    cases.retain(|case| options.filters.is_empty() || case.matches(&options.filters));
    if cases.is_empty() {
        let cause = if options.filters.is_empty() {
            "it holds no cases"
        } else {
            "no case matches the filter"
        };
        return Err(Error::in_file(path, cause));
    }
    if let Some(folder) = &options.keep {
        fs::create_dir_all(folder).map_err(|cause| Error::in_file(folder, cause))?;
    }
    let mut report = Report::new(contexts);
    for case in &cases {
        let skipped = case
            .matches(&options.skips)
            .then(|| Status::Skipped("on request".into()));
        match &case.kind {
            Kind::Validation(validation) => {
                let status = skipped.unwrap_or_else(|| validation.check());
                report.validation.push(case.outcome(&validation.op, status));
            }
            Kind::Computation(computation) => {
                let graph = computation.graph();
                if let (Ok(graph), Some(folder)) = (&graph, &options.keep) {
                    graph.save(folder.join(format!("{}-{}.milane", case.file, case.number)))?;
                }
                for (run, context) in report.runs.iter_mut().zip(contexts) {
                    let check = || {
                        let graph = graph.as_ref().map_err(Error::clone);
                        graph.and_then(|it| computation.check(it, context)).into()
                    };
                    run.outcomes.push(
                        case.outcome(computation.op(), skipped.clone().unwrap_or_else(check)),
                    );
                }
            }
        }
    }
    Ok(report)
}

impl Case {
    fn matches(&self, texts: &[String]) -> bool {
        let title = format!("{}: {}", self.file, self.name).to_lowercase();
        texts
            .iter()
            .any(|text| title.contains(&text.to_lowercase()))
    }

    fn outcome(&self, op: &str, status: Status) -> Outcome {
        Outcome {
            file: self.file.clone(),
            number: self.number,
            name: self.name.clone(),
            op: op.to_owned(),
            required: self.required,
            status,
        }
    }
}

fn files(path: &Path) -> Result<Vec<PathBuf>> {
    if path.is_file() {
        return Ok(vec![path.to_owned()]);
    }
    let list = |folder: &Path| {
        let paths = fs::read_dir(folder)
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut paths: Vec<PathBuf> = paths.map_err(|cause| Error::in_file(folder, cause))?;
        paths.retain(|path| path.is_file() && path.extension().is_some_and(|end| end == "json"));
        paths.sort();
        Ok::<_, Error>(paths)
    };
    let validation = path.join("validation");
    Ok([
        list(path)?,
        if validation.is_dir() {
            list(&validation)?
        } else {
            Vec::new()
        },
    ]
    .concat())
}

fn read(path: &Path) -> Result<Vec<Case>, Box<dyn std::error::Error>> {
    let text = fs::read_to_string(path)?;
    let entries: Vec<Value> = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    let file = path.file_stem().unwrap_or_default().to_string_lossy();
    let case = |(number, entry): (usize, &Value)| {
        let kind = match entry.get("op") {
            Some(_) => Validation::deserialize(entry).map(Kind::Validation),
            None => Computation::deserialize(entry).map(Kind::Computation),
        };
        Ok(Case {
            file: file.to_string(),
            number,
            name: entry["name"].as_str().unwrap_or_default().to_owned(),
            required: entry["required"].as_bool().unwrap_or(true),
            kind: kind.map_err(|cause| format!("case {number}: {cause}"))?,
        })
    };
    (1..).zip(&entries).map(case).collect()
}
