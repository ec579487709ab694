//! Small models written by hand. `checks/` compares many more with ONNX Runtime.

use std::sync::atomic::{AtomicUsize, Ordering};

use milane_cpu::{Cpu, Options};
use milane_graph::{Backend, Buffer, Graph, NodeId, Program, Reason, Result, Role, Sizes, Type};
use prost::Message;

use crate::{Model, proto};

fn node(op_type: &str, inputs: &[&str], output: &str) -> proto::Node {
    proto::Node {
        op_type: op_type.into(),
        inputs: inputs.iter().map(|&name| name.into()).collect(),
        outputs: vec![output.into()],
        ..proto::Node::default()
    }
}

/// A model from float `x`, whose dimensions are numbers or names, and the list `c`, to `y`.
fn file(dims: &[&str], c: &[i64], nodes: Vec<proto::Node>) -> Vec<u8> {
    let dimension = |text: &&str| proto::Dimension {
        size: text.parse().ok(),
        name: (*text).into(),
    };
    let shape = Some(proto::Shape {
        dims: dims.iter().map(dimension).collect(),
    });
    let tensor = Some(proto::TensorType { element: 1, shape });
    let list = proto::Tensor {
        name: "c".into(),
        element: 7,
        dims: vec![c.len() as i64],
        int64s: c.into(),
        ..proto::Tensor::default()
    };
    let graph = proto::Graph {
        nodes,
        initializers: vec![list],
        inputs: vec![proto::Port {
            name: "x".into(),
            ty: Some(proto::Type { tensor }),
        }],
        outputs: vec![proto::Port {
            name: "y".into(),
            ty: None,
        }],
        ..proto::Graph::default()
    };
    let opsets = vec![proto::Opset {
        domain: String::new(),
        version: 21,
    }];
    proto::Model {
        graph: Some(graph),
        opsets,
        functions: Vec::new(),
    }
    .encode_to_vec()
}

/// The CPU, and how many nodes it has compiled.
struct Counting(Cpu, AtomicUsize);

impl Backend for Counting {
    fn takes(&self, graph: &Graph, node: NodeId) -> Result<(), Reason> {
        self.0.takes(graph, node)
    }

    fn alloc(&self, ty: &Type, role: Role) -> Result<Buffer> {
        self.0.alloc(ty, role)
    }

    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>> {
        self.1.fetch_add(graph.nodes().len(), Ordering::Relaxed);
        self.0.compile(graph)
    }
}

fn import_counting(bytes: &[u8]) -> Result<(Graph, usize)> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), bytes).unwrap();
    let cpu = Cpu::new(Options {
        threads: 1,
        ..Options::default()
    })?;
    let backend = Counting(cpu, AtomicUsize::new(0));
    let graph = Model::open(file.path())?.graph(&Sizes::new(), &backend)?;
    Ok((graph, backend.1.into_inner()))
}

fn import(bytes: &[u8]) -> Result<Graph> {
    Ok(import_counting(bytes)?.0)
}

fn result_type(graph: &Graph) -> String {
    graph.ty(graph.outputs()[0].value).to_string()
}

#[test]
fn shape_arithmetic_folds_into_named_dimensions() {
    // Listed last to first, and so out of order.
    let nodes = vec![
        node("Reshape", &["x", "doubled"], "y"),
        node("Mul", &["halved", "swapped"], "doubled"),
        node("Div", &["shape", "c"], "halved"),
        node("Div", &["twos", "c"], "swapped"),
        node("Gather", &["c", "ones"], "twos"),
        node("Div", &["c", "c"], "ones"),
        node("Shape", &["x"], "shape"),
    ];
    let graph = import(&file(&["batch", "6"], &[1, 2], nodes)).unwrap();
    assert_eq!(result_type(&graph), "float32[2*batch, 3]");
    assert_eq!(graph.nodes().len(), 2, "{graph}");
}

#[test]
fn a_chain_of_computed_shapes_is_computed_once() {
    let work = |links: usize| {
        let mut nodes = vec![node("Identity", &["c"], "shape0")];
        for at in 0..links {
            let [shape, real, next] = [("shape", at), ("real", at), ("shape", at + 1)]
                .map(|(name, at)| format!("{name}{at}"));
            nodes.extend([
                node("CastLike", &[&shape, "x"], &real),
                node("CastLike", &[&real, "c"], &next),
                node("Reshape", &["x", &next], &format!("y{at}")),
            ]);
        }
        nodes.push(node("Relu", &[&format!("y{}", links - 1)], "y"));
        let (graph, compiled) = import_counting(&file(&["6"], &[2, 3], nodes)).unwrap();
        assert_eq!(result_type(&graph), "float32[2, 3]");
        compiled
    };
    assert_eq!(work(100), 10 * work(10));
}

#[test]
fn reshape_copies_zeros_and_fills_one_open_axis() {
    let reshape = |to| {
        import(&file(
            &["n", "5", "8"],
            to,
            vec![node("Reshape", &["x", "c"], "y")],
        ))
    };
    assert_eq!(
        result_type(&reshape(&[0, 0, -1, 2]).unwrap()),
        "float32[n, 5, 4, 2]"
    );
    assert!(
        reshape(&[-1, -1])
            .unwrap_err()
            .to_string()
            .contains("more than one -1")
    );
}

#[test]
fn a_size_that_is_needed_is_asked_for_by_name() {
    let error = import(&file(&["n", "1"], &[], vec![node("Squeeze", &["x"], "y")])).unwrap_err();
    assert!(error.to_string().contains("the value of n"), "{error}");
}

#[test]
fn every_cut_of_a_file_is_refused() {
    let whole = file(&["4"], &[2], vec![node("Tile", &["x", "c"], "y")]);
    assert_eq!(result_type(&import(&whole).unwrap()), "float32[8]");
    for len in 0..whole.len() {
        assert!(import(&whole[..len]).is_err(), "{len} bytes");
    }
}

#[test]
fn a_pointer_to_a_model_is_named_as_one() {
    let error = import(b"version https://git-lfs.github.com/spec/v1\n").unwrap_err();
    assert!(error.to_string().contains("git lfs pull"), "{error}");
}

/// The manual lists exactly the ops that are supported.
#[test]
fn the_manual_names_every_op() {
    let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/onnx.md");
    let page = std::fs::read_to_string(page).unwrap();
    let rows = page
        .lines()
        .skip_while(|line| !line.starts_with("| Family"))
        .skip(2);
    let cells = rows.map_while(|row| row.split('|').nth(2));
    let mut listed: Vec<_> = cells.flat_map(str::split_whitespace).collect();
    let mut supported: Vec<_> = crate::supported_ops().collect();
    listed.sort_unstable();
    supported.sort_unstable();
    assert_eq!(listed, supported);
}
