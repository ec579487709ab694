//! What the fuzz targets share.

use std::path::Path;
use std::sync::LazyLock;

use milane::{Array, Context, Device, Graph, Op, Options};
use milane_apple::ane::driver::{Blob, Driver};
use milane_sim::{Ane, Settings};

/// A valid input may ask for gigabytes. Tensors above this size are not computed.
pub const SMALL_BYTES: usize = 1 << 16;

/// The CPU, with no threads.
pub static CONTEXT: LazyLock<Context> = LazyLock::new(|| {
    let options = Options {
        device: Device::Cpu,
        threads: 1,
        ..Options::default()
    };
    Context::new(options).unwrap()
});

/// A simulated machine that starts no thread.
pub fn one_thread() -> Settings {
    Settings {
        threads: 1,
        ..Settings::default()
    }
}

/// Cuts an input in two where `WEIGHTS` first stands.
pub fn program_and_weights(input: &[u8]) -> (&[u8], &[u8]) {
    const MARK: &[u8] = b"WEIGHTS";
    match input.windows(MARK.len()).position(|part| part == MARK) {
        Some(at) => (&input[..at], &input[at + MARK.len()..]),
        None => (input, &[]),
    }
}

/// Gives MIL text and its weight file `w.bin` to the simulated Neural Engine's compiler.
pub fn compile_mil(text: &str, bytes: &[u8]) {
    let name = "w.bin";
    drop(Ane::new(one_thread()).load(text, &[Blob { name, bytes }]));
}

/// Calls `read` on a file with these bytes.
pub fn with_file<T>(bytes: &[u8], read: impl FnOnce(&Path) -> T) -> T {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    read(file.path())
}

/// A small graph that a reader has accepted must also compile and run, or be refused.
pub fn run_on_zeros(graph: &Graph) -> milane::Result<()> {
    let is_small = |node: &milane_graph::Node| {
        let ty = graph.ty(node.output());
        matches!(node.op, Op::Constant(_)) || ty.is_static() && ty.bytes() < SMALL_BYTES
    };
    if !graph.nodes().iter().all(is_small) {
        return Ok(());
    }
    let zeros = |port: &milane::Port| Array::filled_by(graph.ty(port.value).clone(), |_| Ok(()));
    let arrays: Vec<_> = graph.inputs().iter().map(zeros).collect::<Result<_, _>>()?;
    let names = graph.inputs().iter().map(|port| port.name.as_str());
    let inputs: Vec<_> = names.zip(&arrays).collect();
    CONTEXT.build(graph)?.compute(&inputs).map(drop)
}
