//! Computes values that depend on constants and given inputs alone.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};

use milane_graph::{Array, Backend, Builder, Graph, Op, Operand, Result, Value};

pub struct Evaluator<'b> {
    backend: &'b dyn Backend,
    given: HashMap<&'b str, &'b Array>,
    /// Earlier results, so that a chain of such values is computed only once.
    computed: RefCell<HashMap<Value, Array>>,
}

impl<'b> Evaluator<'b> {
    pub fn new(backend: &'b dyn Backend, given: &[(&'b str, &'b Array)]) -> Self {
        Self {
            backend,
            given: given.iter().copied().collect(),
            computed: RefCell::default(),
        }
    }

    pub fn data(&self, graph: &Graph, value: Value) -> Result<Array> {
        if let Some(data) = self.at_hand(graph, value) {
            return Ok(data);
        }
        let part = Builder::allowing_empty_tensors();
        let copy = self.copy(graph, value, &part)?.identity()?.value();
        let data = part.graph().evaluate(&[copy], self.backend)?.remove(0);
        self.computed.borrow_mut().insert(value, data.clone());
        Ok(data)
    }

    fn at_hand(&self, graph: &Graph, value: Value) -> Option<Array> {
        let node = graph.producer(value);
        match &node.op {
            Op::Constant(_) => graph.constant(value).cloned(),
            Op::Input(_) => self.given.get(&*node.label).copied().cloned(),
            _ => self.computed.borrow().get(&value).cloned(),
        }
    }

    /// Adds to `part` the nodes between `value` and what is at hand.
    fn copy<'p>(&self, graph: &Graph, value: Value, part: &'p Builder) -> Result<Operand<'p>> {
        let (mut copies, mut needed, mut open) = (HashMap::new(), BTreeSet::new(), vec![value]);
        while let Some(value) = open.pop() {
            if let Some(data) = self.at_hand(graph, value) {
                copies.insert(value, part.constant(data)?);
            } else if needed.insert(graph.source(value)) {
                open.extend(graph.producer(value).inputs());
            }
        }
        for node in needed.into_iter().map(|id| &graph.nodes()[id]) {
            let slots = node.slots.iter().map(|slot| slot.map(|it| copies[&it]));
            let results = match &node.op {
                Op::Input(input) => vec![part.input(&node.label, input.0.clone())?],
                op => part.op(op.clone(), &slots.collect::<Vec<_>>())?,
            };
            copies.extend(node.outputs.iter().copied().zip(results));
        }
        Ok(copies[&value])
    }
}
