//! Builds graphs, validating each op as it is added.

use std::cell::{Ref, RefCell, RefMut};
use std::collections::HashSet;
use std::sync::Arc;

use crate::error::require;
use crate::ops::{self, Signature};
use crate::{
    Array, DataType, Error, Graph, Node, Number, Op, Operand, Port, Result, Role, Type, Value,
};

/// WebNN's `MLGraphBuilder`. The operators are methods of the [`Operand`]s that it hands out.
#[derive(Debug, Default)]
pub struct Builder {
    graph: RefCell<Graph>,
    label: RefCell<Arc<str>>,
    port_names: RefCell<HashSet<String>>,
    /// Versions of states that an update has overwritten.
    replaced: RefCell<HashSet<Value>>,
    allows_empty: bool,
    max_tensor_bytes: Option<usize>,
}

impl Builder {
    /// A builder that follows WebNN, where a fixed dimension is at least 1.
    pub fn new() -> Self {
        Self::default()
    }

    /// A builder that also takes fixed dimensions of 0, as ONNX does.
    pub fn allowing_empty_tensors() -> Self {
        Self {
            allows_empty: true,
            ..Self::default()
        }
    }

    /// Refuses any tensor above `bytes`: WebNN's `maxTensorByteLength`, for a device with little
    /// memory or a graph from elsewhere.
    pub fn with_max_tensor_bytes(mut self, bytes: usize) -> Self {
        self.max_tensor_bytes = Some(bytes);
        self
    }

    /// Declares an input that holds exactly its type.
    pub fn input(&self, name: &str, ty: Type) -> Result<Operand<'_>> {
        self.input_as(name, ty, Role::Plain)
    }

    /// Declares an input whose tensor has `role`.
    pub fn input_as(&self, name: &str, ty: Type, role: Role) -> Result<Operand<'_>> {
        let port = self.port(name, ops::Input(ty).into(), role)?;
        let operand = self.operand(port.value);
        self.graph_mut().inputs.push(port);
        Ok(operand)
    }

    /// Declares a tensor that the graph may [`update`](Operand::update) in place.
    pub fn state(&self, name: &str, ty: Type, role: Role) -> Result<Operand<'_>> {
        let port = self.port(name, ops::State(ty).into(), role)?;
        let operand = self.operand(port.value);
        self.graph_mut().states.push(port);
        Ok(operand)
    }

    fn port(&self, name: &str, op: Op, role: Role) -> Result<Port> {
        require!(!name.is_empty(), "{}: the name is empty", op.name());
        require!(
            !self.port_names.borrow().contains(name),
            "{}: the name {name:?} is taken",
            op.name()
        );
        let value = self.labeled(name, || self.push(op, &[]))?[0].value();
        self.port_names.borrow_mut().insert(name.to_owned());
        Ok(Port {
            name: name.to_owned(),
            value,
            role,
        })
    }

    /// Adds data to the graph.
    pub fn constant(&self, data: Array) -> Result<Operand<'_>> {
        self.apply(ops::Constant(data), [])
    }

    /// Adds a constant of rank 0.
    pub fn scalar(&self, dtype: DataType, value: impl Into<Number>) -> Result<Operand<'_>> {
        if dtype.bits() < 8 {
            return Err(self.refusal("constant", format!("a scalar cannot be {dtype}")));
        }
        self.constant(Array::scalar(dtype, value))
    }

    /// A tensor with `value` everywhere.
    pub fn full(&self, ty: &Type, value: impl Into<Number>) -> Result<Operand<'_>> {
        self.scalar(ty.dtype, value)?.expand(&ty.shape)
    }

    /// Gives `label` to the ops that `work` adds. Errors and reports show it.
    pub fn labeled<T>(&self, label: &str, work: impl FnOnce() -> T) -> T {
        let outer = self.label.replace(label.into());
        let result = work();
        self.label.replace(outer);
        result
    }

    /// Adds any op but a port. `slots` are its operands, in the order that the op documents.
    pub fn op<'b>(
        &'b self,
        op: impl Into<Op>,
        slots: &[Option<Operand<'b>>],
    ) -> Result<Vec<Operand<'b>>> {
        let op = op.into();
        require!(
            !matches!(op, Op::Input(_) | Op::State(_)),
            "{}: a port needs a name",
            op.name()
        );
        self.push(op, slots)
    }

    /// Adds an op with no absent operand, and gives its first result.
    pub fn apply<'b>(
        &'b self,
        op: impl Into<Op>,
        operands: impl IntoIterator<Item = Operand<'b>>,
    ) -> Result<Operand<'b>> {
        Ok(self.op(op, &operands.into_iter().map(Some).collect::<Vec<_>>())?[0])
    }

    fn push<'b>(&'b self, op: Op, slots: &[Option<Operand<'b>>]) -> Result<Vec<Operand<'b>>> {
        let types = self.infer(&op, slots).map_err(|cause| {
            let given: Vec<_> = slots
                .iter()
                .flatten()
                .take(8)
                .map(|operand| operand.ty().to_string())
                .collect();
            let given = if given.is_empty() {
                String::new()
            } else {
                format!(" (given {})", given.join(", "))
            };
            self.refusal(op.name(), format!("{cause}{given}"))
        })?;
        let mut slots: Vec<_> = slots.iter().map(|slot| slot.map(Operand::value)).collect();
        slots.truncate(
            slots
                .iter()
                .rposition(Option::is_some)
                .map_or(0, |last| last + 1),
        );
        if let Op::Update(_) = op {
            self.replaced.borrow_mut().extend(slots[0]);
        }
        let mut graph = self.graph_mut();
        let (id, first) = (graph.nodes.len(), graph.values.len());
        graph.values.extend(types.into_iter().map(|ty| (ty, id)));
        let outputs: Vec<_> = (first..graph.values.len()).map(Value).collect();
        let operands = outputs.iter().map(|&value| self.operand(value)).collect();
        graph.nodes.push(Node {
            op,
            slots,
            outputs,
            label: self.label.borrow().clone(),
        });
        Ok(operands)
    }

    fn infer(&self, op: &Op, slots: &[Option<Operand<'_>>]) -> Result<Vec<Type>> {
        slots
            .iter()
            .flatten()
            .try_for_each(|&operand| self.check_readable(operand))?;
        let graph = self.graph();
        let types: Vec<_> = slots
            .iter()
            .map(|slot| slot.map(|operand| graph.ty(operand.value())))
            .collect();
        let results = op.definition().infer(Signature(&types))?;
        if let (Op::Update(_), Some(target)) = (op, slots.first().copied().flatten()) {
            let is_state = matches!(
                graph.producer(target.value()).op,
                Op::State(_) | Op::Update(_)
            );
            require!(is_state, "only a state can be updated");
        }
        for ty in &results {
            ty.validate()?;
            if let Some(limit) = self.max_tensor_bytes {
                require!(ty.bytes() <= limit, "{ty} takes more than {limit} bytes");
            }
            require!(
                self.allows_empty || ty.shape.iter().all(|dim| *dim != 0),
                "{ty} has a dimension of 0"
            );
        }
        Ok(results)
    }

    pub(crate) fn check_readable(&self, operand: Operand<'_>) -> Result<()> {
        require!(
            std::ptr::eq(operand.builder(), self),
            "an operand comes from another builder"
        );
        let is_replaced = self.replaced.borrow().contains(&operand.value());
        require!(
            !is_replaced,
            "a state is read after its update; use the update's result"
        );
        Ok(())
    }

    /// A type error in `op`, with the current label.
    pub(crate) fn refusal(&self, op: &str, cause: impl std::fmt::Display) -> Error {
        Error::Type(format!(
            "{}: {cause}",
            ops::describe(op, &self.label.borrow())
        ))
    }

    /// The graph that computes the named `outputs` and every update, with nothing else in it.
    pub fn build<'b>(
        &'b self,
        outputs: impl IntoIterator<Item = (impl AsRef<str>, Operand<'b>)>,
    ) -> Result<Graph> {
        self.build_as(
            outputs
                .into_iter()
                .map(|(name, operand)| (name, operand, Role::Plain)),
        )
    }

    /// [`Self::build`] for a graph that only updates state.
    pub fn build_updates(&self) -> Result<Graph> {
        self.build(Vec::<(&str, _)>::new())
    }

    /// [`Self::build`], with a role for each output's tensor.
    pub fn build_as<'b>(
        &'b self,
        outputs: impl IntoIterator<Item = (impl AsRef<str>, Operand<'b>, Role)>,
    ) -> Result<Graph> {
        let (mut ports, mut names, mut values) = (Vec::new(), HashSet::new(), HashSet::new());
        for (name, mut operand, role) in outputs {
            let name = name.as_ref().to_owned();
            require!(!name.is_empty(), "build: an output's name is empty");
            require!(
                names.insert(name.clone()),
                "build: two outputs are named {name:?}"
            );
            self.check_readable(operand)
                .map_err(|cause| self.refusal("build", cause))?;
            let is_stored = {
                let op = &operand.producer().op;
                op.is_source() || matches!(op, Op::Update(_))
            };
            if is_stored || !values.insert(operand.value()) {
                operand = operand.identity()?;
            }
            ports.push(Port {
                name,
                value: operand.value(),
                role,
            });
        }
        let updates = !self.replaced.borrow().is_empty();
        require!(
            updates || !ports.is_empty(),
            "build: the graph has no output and no update"
        );
        let graph = self.graph().live_part(ports);
        for node in graph.nodes() {
            node.op.definition().check_computable(&graph, node)?;
        }
        Ok(graph)
    }

    /// The operand for a value of this builder, for bindings that cannot hold a borrow.
    pub fn operand(&self, value: Value) -> Operand<'_> {
        Operand::new(self, value)
    }

    /// What has been built so far. Drop it before adding more.
    pub fn graph(&self) -> Ref<'_, Graph> {
        self.graph.borrow()
    }

    pub(crate) fn graph_mut(&self) -> RefMut<'_, Graph> {
        self.graph.borrow_mut()
    }
}
