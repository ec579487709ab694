//! Walks a model's graph, its functions and the branches that are taken.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};

use milane_graph::{Array, Backend, Builder, Error, Graph, Op, Operand, Result, Type, Value};

use crate::known::Known;
use crate::node::{Attributes, Node};
use crate::tensor::{BOOL, Reader, data_type};
use crate::{ops, proto};

/// How deep functions and branches may nest.
const MAX_DEPTH: usize = 32;
/// How many nodes a model may have once its functions are inlined, and the graph made from it.
const MAX_NODES: usize = 2_000_000;
/// How many bytes all the tables that importing computes may take.
const MAX_TABLE_BYTES: usize = 1 << 30;

/// A model's own functions, by domain, name and overload.
pub struct Functions<'m>(HashMap<[&'m str; 3], &'m proto::Function>);

impl<'m> Functions<'m> {
    pub fn new(all: &'m [proto::Function]) -> Self {
        let entry = |it: &'m proto::Function| ([&*it.domain, &*it.name, &*it.overload], it);
        Self(all.iter().map(entry).collect())
    }

    pub fn called_by(&self, node: &'m proto::Node) -> Option<&'m proto::Function> {
        self.0
            .get(&[&*node.domain, &*node.op_type, &*node.overload])
            .copied()
    }
}

pub struct Importer<'b> {
    pub builder: &'b Builder,
    pub known: Known<'b>,
    reader: Reader,
    functions: Functions<'b>,
    /// Whether a value is a `bool`: for the inputs and constants that are, and any that was asked about.
    truths: RefCell<HashMap<Value, bool>>,
    nodes: Cell<usize>,
    table_bytes: Cell<usize>,
}

/// The names that a graph, branch or function body sees.
#[derive(Default)]
struct Scope<'s, 'b> {
    /// `None` for an argument that the caller left out.
    operands: HashMap<&'b str, Option<Operand<'b>>>,
    /// Read on first use, so that unused ones cost nothing and may have any type.
    initializers: HashMap<&'b str, (&'b proto::Tensor, Cell<Option<Operand<'b>>>)>,
    outer: Option<&'s Scope<'s, 'b>>,
    /// The attributes of the call, in a function's body.
    arguments: Attributes<'b>,
    opset: i64,
    depth: usize,
}

impl<'b> Importer<'b> {
    pub fn new(
        builder: &'b Builder,
        backend: &'b dyn Backend,
        reader: Reader,
        functions: Functions<'b>,
        given: &'b [(&'b str, &'b Array)],
    ) -> Self {
        let known = Known::new(builder, backend, given);
        Self {
            builder,
            known,
            reader,
            functions,
            truths: RefCell::default(),
            nodes: Cell::new(0),
            table_bytes: Cell::new(0),
        }
    }

    pub fn model(
        &self,
        graph: &'b proto::Graph,
        inputs: Vec<(&'b proto::Port, Type)>,
        opset: i64,
    ) -> Result<Graph> {
        let mut scope = Scope {
            opset,
            ..Scope::default()
        };
        for (port, ty) in inputs {
            let input = self.builder.input(&port.name, ty)?;
            self.note_element(input, port.tensor().map_or(0, |ty| ty.element));
            scope.operands.insert(&port.name, Some(input));
        }
        let results = self.graph(graph, scope)?;
        for (port, result) in graph.outputs.iter().zip(&results) {
            if let Some(declared) = port.tensor().filter(|ty| ty.element != 0) {
                let (name, dtype) = (&port.name, data_type(declared.element)?);
                require!(
                    result.dtype() == dtype,
                    "the output {name:?} is declared as {dtype}, but is {}",
                    result.dtype()
                );
            }
        }
        self.builder
            .build(graph.outputs.iter().map(|port| &port.name).zip(results))
    }

    fn graph(&self, graph: &'b proto::Graph, mut scope: Scope<'_, 'b>) -> Result<Vec<Operand<'b>>> {
        require!(
            graph.sparse_initializers.is_empty(),
            "sparse initializers are not supported"
        );
        let lazy = |tensor: &'b proto::Tensor| (tensor.name.as_str(), (tensor, Cell::new(None)));
        scope.initializers = graph.initializers.iter().map(lazy).collect();
        self.body(
            &graph.nodes,
            graph.outputs.iter().map(|port| &port.name),
            scope,
        )
    }

    fn body(
        &self,
        nodes: &'b [proto::Node],
        outputs: impl Iterator<Item = &'b String>,
        mut scope: Scope<'_, 'b>,
    ) -> Result<Vec<Operand<'b>>> {
        require!(
            scope.depth <= MAX_DEPTH,
            "functions and branches nest more than {MAX_DEPTH} deep"
        );
        for node in in_order(nodes)? {
            let label = [&node.name]
                .into_iter()
                .chain(&node.outputs)
                .find(|name| !name.is_empty());
            let label = label.map_or("", String::as_str);
            let results = self.node(node, label, &scope).map_err(|cause| {
                Error::Type(format!(
                    "{} {label:?}: {cause}",
                    node.op_type.escape_debug()
                ))
            })?;
            let named = node
                .outputs
                .iter()
                .zip(results)
                .filter(|(name, _)| !name.is_empty());
            scope
                .operands
                .extend(named.map(|(name, result)| (name.as_str(), Some(result))));
        }
        let result = |name: &String| {
            let missing = || Error::Type(format!("the output {name:?} is an absent argument"));
            self.find(name, &scope)?.ok_or_else(missing)
        };
        outputs.map(result).collect()
    }

    fn node(
        &self,
        proto: &'b proto::Node,
        label: &str,
        scope: &Scope<'_, 'b>,
    ) -> Result<Vec<Operand<'b>>> {
        self.nodes.set(self.nodes.get() + 1);
        require!(
            self.nodes.get().max(self.builder.graph().nodes().len()) <= MAX_NODES,
            "the graph grows past {MAX_NODES} nodes"
        );
        let inputs = proto.inputs.iter().map(|name| self.find(name, scope));
        let attributes = Attributes::of(proto, &scope.arguments);
        let node = Node::new(
            self,
            proto,
            inputs.collect::<Result<_>>()?,
            attributes,
            scope.opset,
        );
        let results = match self.functions.called_by(proto) {
            Some(function) => self.call(function, node, scope.depth + 1)?,
            None if proto.op_type == "If" => self.branch(&node, scope)?,
            None => {
                let first = self.builder.graph().nodes().len();
                let results = self.builder.labeled(label, || ops::convert(&node))?;
                if proto.op_type != "Constant" {
                    self.count_tables(first)?;
                }
                node.check_all_read()?;
                results
                    .into_iter()
                    .map(|result| self.folded(result))
                    .collect::<Result<_>>()?
            }
        };
        let wanted = proto.outputs.iter().rposition(|name| !name.is_empty());
        require!(
            wanted.is_none_or(|last| last < results.len()),
            "it has {} outputs here, but the model asks for more",
            results.len()
        );
        Ok(results)
    }

    /// Counts the constants that have been added since the node `first`.
    fn count_tables(&self, first: usize) -> Result<()> {
        let graph = self.builder.graph();
        let added = graph.nodes()[first..].iter();
        let tables = added.filter_map(|node| graph.constant(node.output()));
        let bytes: usize = tables.map(|table| table.bytes().len()).sum();
        self.table_bytes.update(|before| before + bytes);
        require!(
            self.table_bytes.get() <= MAX_TABLE_BYTES,
            "the tables that importing computes grow past {MAX_TABLE_BYTES} bytes"
        );
        Ok(())
    }

    fn call(
        &self,
        function: &'b proto::Function,
        node: Node<'_, 'b>,
        depth: usize,
    ) -> Result<Vec<Operand<'b>>> {
        let argument = |(slot, name): (usize, &'b String)| (name.as_str(), node.optional(slot));
        let scope = Scope {
            operands: function.inputs.iter().enumerate().map(argument).collect(),
            opset: proto::standard_version(&function.opsets).unwrap_or(node.opset),
            arguments: node.attributes.with_defaults(&function.defaults),
            depth,
            ..Scope::default()
        };
        self.body(&function.nodes, function.outputs.iter(), scope)
    }

    /// A graph has no control flow, so the condition must be known now.
    fn branch(&self, node: &Node<'_, 'b>, outer: &Scope<'_, 'b>) -> Result<Vec<Operand<'b>>> {
        let name = if node.constant(0)? == 0 {
            "else_branch"
        } else {
            "then_branch"
        };
        let scope = Scope {
            outer: Some(outer),
            arguments: outer.arguments.clone(),
            opset: outer.opset,
            depth: outer.depth + 1,
            ..Scope::default()
        };
        self.graph(node.graph(name)?, scope)
    }

    fn find(&self, name: &str, scope: &Scope<'_, 'b>) -> Result<Option<Operand<'b>>> {
        if name.is_empty() {
            return Ok(None);
        }
        for scope in std::iter::successors(Some(scope), |scope| scope.outer) {
            if let Some(&operand) = scope.operands.get(name) {
                return Ok(operand);
            }
            if let Some((tensor, operand)) = scope.initializers.get(name) {
                if operand.get().is_none() {
                    let in_tensor =
                        |cause| Error::Type(format!("the initializer {name:?}: {cause}"));
                    operand.set(Some(self.constant(tensor).map_err(in_tensor)?));
                }
                return Ok(operand.get());
            }
        }
        Err(Error::Type(format!(
            "no input, initializer or node gives {name:?}"
        )))
    }

    pub fn constant(&self, tensor: &proto::Tensor) -> Result<Operand<'b>> {
        let constant = self.builder.constant(self.reader.array(tensor)?)?;
        self.note_element(constant, tensor.element);
        Ok(constant)
    }

    /// Shape arithmetic whose result is the same for every size becomes a constant.
    fn folded(&self, result: Operand<'b>) -> Result<Operand<'b>> {
        let Some(data) = self.known.fixed_result(result) else {
            return Ok(result);
        };
        let constant = self.builder.constant(data)?;
        if self.is_boolean(result) {
            self.note_element(constant, BOOL);
        }
        Ok(constant)
    }

    fn note_element(&self, source: Operand<'b>, element: i32) {
        if element == BOOL {
            self.truths.borrow_mut().insert(source.value(), true);
        }
    }

    /// Whether ONNX sees this `uint8` operand as `bool`.
    pub fn is_boolean(&self, operand: Operand<'b>) -> bool {
        let answer = self.traces_to_truth(operand.value());
        self.truths.borrow_mut().insert(operand.value(), answer);
        answer
    }

    fn traces_to_truth(&self, mut value: Value) -> bool {
        let (graph, truths) = (self.builder.graph(), self.truths.borrow());
        while graph.ty(value).dtype == milane_graph::DataType::U8 {
            if let Some(&answer) = truths.get(&value) {
                return answer;
            }
            let node = graph.producer(value);
            value = match &node.op {
                op if op.is_source() => return false,
                Op::Binary(op) if op.is_predicate() => return true,
                Op::Unary(op) if *op != milane_graph::ops::Unary::Identity => return true,
                Op::Cast(_) => return false,
                Op::Where(_) => node.input(1),
                _ => node.input(0),
            };
        }
        false
    }
}

/// Each node after those that it reads. ONNX asks for this order, but some converters break it.
fn in_order(nodes: &[proto::Node]) -> Result<Vec<&proto::Node>> {
    let mut makers = HashMap::new();
    for (id, node) in nodes.iter().enumerate() {
        for name in node.outputs.iter().filter(|name| !name.is_empty()) {
            require!(makers.insert(name, id).is_none(), "two nodes make {name:?}");
        }
    }
    let (mut waits, mut readers) = (vec![0; nodes.len()], vec![Vec::new(); nodes.len()]);
    for (id, node) in nodes.iter().enumerate() {
        node.visit(&mut |inner| {
            let returned = inner
                .subgraphs()
                .flat_map(|it| &it.outputs)
                .map(|port| &port.name);
            for &maker in inner
                .inputs
                .iter()
                .chain(returned)
                .filter_map(|name| makers.get(name))
            {
                waits[id] += 1;
                readers[maker].push(id);
            }
        });
    }
    let (mut order, mut ready) = (Vec::new(), VecDeque::new());
    for next in 0..nodes.len() {
        ready.extend((waits[next] == 0).then_some(next));
        while let Some(id) = ready.pop_front() {
            order.push(&nodes[id]);
            for &reader in &readers[id] {
                waits[reader] -= 1;
                ready.extend((waits[reader] == 0 && reader < next).then_some(reader));
            }
        }
    }
    match waits.iter().position(|&count| count > 0) {
        Some(id) => Err(Error::Type(format!(
            "the graph has a cycle, which {:?} waits on",
            nodes[id].outputs.first().unwrap_or(&nodes[id].name)
        ))),
        None => Ok(order),
    }
}
