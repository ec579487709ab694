//! An ONNX file that has been parsed, and whose ops are all supported.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use milane_graph::{Array, Backend, Builder, Error, Graph, Result, Sizes, map_file};
use prost::Message;

use crate::import::{Functions, Importer};
use crate::tensor::{BOOL, Reader};
use crate::{ops, ports, proto};

/// The latest version of the standard operators whose semantics are implemented.
pub const NEWEST_OPSET: i64 = 29;

/// An ONNX model. Its weights stay in the mapped file.
pub struct Model {
    path: PathBuf,
    opset: i64,
    graph: proto::Graph,
    functions: Vec<proto::Function>,
}

impl Model {
    /// Parses the file. If any op is unsupported, the error lists them all.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::parse(path).map_err(|cause| Error::in_file(path, cause))
    }

    fn parse(path: &Path) -> Result<Self, Box<dyn std::error::Error>> {
        let malformed =
            |cause: &dyn std::fmt::Display| format!("this is not a whole ONNX model: {cause}");
        let bytes = map_file(path)?;
        if bytes.starts_with(b"version https://git-lfs") {
            return Err("is a Git LFS pointer, not the model; run `git lfs pull`".into());
        }
        let file = proto::Model::decode(bytes).map_err(|cause| malformed(&cause))?;
        let graph = file.graph.ok_or_else(|| malformed(&"it has no graph"))?;
        if file.opsets.is_empty() {
            return Err(malformed(&"it names no opset").into());
        }
        let model = Self {
            path: path.to_owned(),
            opset: proto::standard_version(&file.opsets).unwrap_or(NEWEST_OPSET),
            graph,
            functions: file.functions,
        };
        model.check_support()?;
        Ok(model)
    }

    fn check_support(&self) -> Result<()> {
        let versions = self
            .functions
            .iter()
            .filter_map(|it| proto::standard_version(&it.opsets));
        let newest = versions.fold(self.opset, i64::max);
        require!(
            newest <= NEWEST_OPSET,
            "it uses opset {newest}, but this milane reads up to {NEWEST_OPSET}; \
             upgrade milane, or export with an older opset"
        );
        let functions = Functions::new(&self.functions);
        let bodies = self.functions.iter().flat_map(|function| &function.nodes);
        let mut missing = BTreeMap::<String, usize>::new();
        for node in self.graph.nodes.iter().chain(bodies) {
            node.visit(&mut |node| {
                let is_standard = proto::is_standard(&node.domain);
                if functions.called_by(node).is_none() && !(is_standard && ops::has(&node.op_type))
                {
                    let domain = if is_standard {
                        ""
                    } else {
                        &format!("{}.", node.domain)
                    };
                    *missing
                        .entry(format!("{domain}{}", node.op_type))
                        .or_default() += 1;
                }
            });
        }
        let list: Vec<_> = missing
            .iter()
            .map(|(op, count)| format!("{} ({count})", op.escape_debug()))
            .collect();
        require!(
            list.is_empty(),
            "these ops are not supported: {}",
            list.join(", ")
        );
        Ok(())
    }

    /// The model as a graph. Named dimensions that `sizes` does not give stay open, and one with
    /// no name is called after its input and axis, as in `image[0]`. `backend` computes the
    /// constants that decide shapes.
    pub fn graph(&self, sizes: &Sizes, backend: &dyn Backend) -> Result<Graph> {
        self.import(sizes, &[], backend)
    }

    /// The model as a static graph for these very inputs: it has their shapes, and where an
    /// input's *values* decide a shape or an axis, it holds for those values only.
    pub fn graph_for(&self, inputs: &[(&str, &Array)], backend: &dyn Backend) -> Result<Graph> {
        self.import(&Sizes::new(), inputs, backend)
    }

    fn import(
        &self,
        sizes: &Sizes,
        given: &[(&str, &Array)],
        backend: &dyn Backend,
    ) -> Result<Graph> {
        let builder = Builder::allowing_empty_tensors();
        let functions = Functions::new(&self.functions);
        let importer = Importer::new(
            &builder,
            backend,
            Reader::beside(&self.path),
            functions,
            given,
        );
        ports::input_types(&self.graph, sizes, given)
            .and_then(|inputs| importer.model(&self.graph, inputs, self.opset))
            .map_err(|cause| Error::in_file(&self.path, cause))
    }

    /// Whether the model declares this output as `bool`. The graph gives it as `uint8`.
    pub fn is_boolean(&self, output: &str) -> bool {
        let mut ports = self.graph.outputs.iter().filter(|port| port.name == output);
        ports.any(|port| port.tensor().is_some_and(|ty| ty.element == BOOL))
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Model").field(&self.path).finish()
    }
}
