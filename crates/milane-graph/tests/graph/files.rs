//! Graph files: they keep every op, earlier ones still open, and damaged ones are refused.

use std::fs;
use std::path::Path;

use fastrand::Rng;
use milane_graph::{Backend, Builder, Dim, Graph, Type};

use crate::samples;
use crate::support::{CPU, compile, graph, random_inputs};

/// Every sample on constant inputs, each followed by the result that it had when it was saved.
const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/graph/stored/v1.milane");

fn with_named_dimensions() -> Graph {
    graph(|b| {
        let n = Dim::named("n", 9);
        let x = b.input("x", Type::f32([&n * 2 + 1]))?;
        x.narrow(0, 1, (&n / 3).least(2))?.shape()
    })
}

#[test]
fn every_op_comes_back_as_it_was() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for graph in samples::all().into_iter().chain([with_named_dimensions()]) {
        graph.save(file.path()).unwrap();
        assert_eq!(Graph::load(file.path()).unwrap(), graph);
    }
}

#[test]
fn a_graph_is_saved_as_the_same_bytes_each_time() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let saved = || {
        with_named_dimensions().save(file.path()).unwrap();
        fs::read(file.path()).unwrap()
    };
    assert!((0..16).all(|_| saved() == saved()));
}

/// Run with `MILANE_STORE_GRAPH=FILE` to make the stored file of a new version.
#[test]
fn a_graph_of_the_first_release_gives_its_results() {
    if let Some(path) = std::env::var_os("MILANE_STORE_GRAPH") {
        store(path.as_ref());
    }
    let results = compile(&Graph::load(STORED).unwrap())(&[]);
    assert!(results.len() > 200);
    for pair in results.chunks(2) {
        assert_eq!(pair[0].ty(), pair[1].ty());
        for (now, then) in pair[0].numbers().zip(pair[1].numbers()) {
            let (now, then) = (now.to_f64(), then.to_f64());
            assert!((now - then).abs() <= 1e-5 * then.abs().max(1.0), "{pair:?}");
        }
    }
}

fn store(path: &Path) {
    let (builder, mut outputs) = (Builder::new(), Vec::new());
    for graph in samples::all() {
        let inputs = random_inputs(&mut Rng::with_seed(0), &graph);
        let constant = |data| builder.constant(data).unwrap();
        let result = constant(compile(&graph)(&inputs).remove(0));
        let inputs: Vec<_> = inputs.into_iter().map(constant).collect();
        outputs.extend([builder.inline(&graph, &inputs, &[]).unwrap()[0], result]);
    }
    let named = outputs
        .into_iter()
        .enumerate()
        .map(|(at, it)| (at.to_string(), it));
    builder.build(named).unwrap().save(path).unwrap();
}

#[test]
fn a_newer_version_and_a_short_file_are_refused() {
    let (file, whole) = (
        tempfile::NamedTempFile::new().unwrap(),
        fs::read(STORED).unwrap(),
    );
    let refusal = |bytes: &[u8]| {
        fs::write(file.path(), bytes).unwrap();
        Graph::load(file.path()).unwrap_err().to_string()
    };
    let key = br#""milane.version":""#;
    let mut newer = whole.clone();
    newer[whole.windows(key.len()).position(|it| it == key).unwrap() + key.len()] = b'9';
    assert!(refusal(&newer).contains("version 9, but"));
    for len in [0, 5, 100, whole.len() - 1] {
        assert!(refusal(&whole[..len]).contains("not a whole milane graph"));
    }
}

/// Puts odd numbers in place of a file's own. `MILANE_MUTATIONS` sets how many files are tried.
#[test]
fn a_damaged_graph_is_refused_or_runs() {
    const NUMBERS: [&str; 10] = [
        "0",
        "1",
        "2",
        "3",
        "7",
        "-1",
        "9",
        "2147483647",
        "9223372036854775807",
        "18446744073709551615",
    ];
    let (mut rng, file) = (Rng::with_seed(0), tempfile::NamedTempFile::new().unwrap());
    let saved = |graph: Graph| {
        graph.save(file.path()).unwrap();
        fs::read(file.path()).unwrap()
    };
    let files: Vec<_> = samples::all()
        .into_iter()
        .chain([with_named_dimensions()])
        .map(saved)
        .collect();
    let rounds = std::env::var("MILANE_MUTATIONS").map_or(2000, |it| it.parse().unwrap());
    let mut refused = 0;
    for _ in 0..rounds {
        let (len, rest) = files[rng.usize(..files.len())].split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*len) as usize);
        let mut header = header.to_vec();
        for _ in 0..rng.usize(1..3) {
            let digits: Vec<_> = (0..header.len())
                .filter(|&at| header[at].is_ascii_digit())
                .collect();
            let at = digits[rng.usize(..digits.len())];
            header.splice(at..=at, NUMBERS[rng.usize(..NUMBERS.len())].bytes());
        }
        fs::write(
            file.path(),
            [&(header.len() as u64).to_le_bytes()[..], &header, data].concat(),
        )
        .unwrap();
        let Ok(graph) = Graph::load(file.path()) else {
            refused += 1;
            continue;
        };
        let values = || graph.nodes().iter().flat_map(|node| &node.outputs);
        let is_small = values().all(|&value| graph.ty(value).count() < 1 << 16);
        if is_small && graph.is_static() && CPU.compile(&graph).is_ok() {
            compile(&graph)(&random_inputs(&mut rng, &graph));
        }
    }
    assert!(refused > rounds / 4 && refused < rounds);
}
