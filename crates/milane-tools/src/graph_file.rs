//! A graph on disk, in either format that the commands take.

use std::path::{Path, PathBuf};

use milane::{Array, Context, Error, Graph, Result, Sizes};
use milane_onnx::Model;

/// An ONNX model, or a graph that [`Graph::save`] wrote.
#[derive(Debug)]
pub struct GraphFile(Format);

#[derive(Debug)]
enum Format {
    Onnx(Model),
    Milane(PathBuf, Graph),
}

impl GraphFile {
    /// Reads the file, as ONNX if its name ends in `.onnx`.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            let cause = "is a folder, not an ONNX model or a milane graph; \
                         a language model's folder is for `generate` and `export`";
            return Err(Error::in_file(path, cause));
        }
        if path
            .extension()
            .is_some_and(|it| it.eq_ignore_ascii_case("onnx"))
        {
            return Model::open(path).map(|model| Self(Format::Onnx(model)));
        }
        match Graph::load(path) {
            Err(Error::File { path, cause }) if path.is_file() => Err(Error::in_file(
                &path,
                format!("{cause} (only a name that ends in .onnx is read as ONNX)"),
            )),
            graph => Ok(Self(Format::Milane(path.to_owned(), graph?))),
        }
    }

    /// The graph, with the named dimensions in `sizes` fixed and the others open.
    pub fn graph(&self, sizes: &Sizes, context: &Context) -> Result<Graph> {
        match &self.0 {
            Format::Onnx(model) => model.graph(sizes, context.cpu()),
            Format::Milane(path, graph) => graph
                .bind(sizes)
                .map_err(|cause| Error::in_file(path, cause)),
        }
    }

    /// The graph for these very inputs; see [`Model::graph_for`].
    pub(crate) fn graph_for(&self, inputs: &[(&str, &Array)], context: &Context) -> Result<Graph> {
        match &self.0 {
            Format::Onnx(model) => model.graph_for(inputs, context.cpu()),
            Format::Milane(_, graph) => Ok(graph.clone()),
        }
    }

    /// Whether the file declares this `uint8` output as `bool`.
    pub fn is_boolean(&self, output: &str) -> bool {
        matches!(&self.0, Format::Onnx(model) if model.is_boolean(output))
    }
}
