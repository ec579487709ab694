//! Programs, functions and their values.

use crate::error::require;
use crate::{Op, Result, Tensor, Type};

/// A value of the function that made it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Var(pub(crate) usize);

impl Var {
    /// The position in [`Function::values`].
    pub fn index(self) -> usize {
        self.0
    }
}

/// Where a value comes from.
#[derive(Debug, Clone, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "nearly every value is an op")]
pub enum Definition {
    /// The caller supplies it.
    Input,
    /// It persists between calls, and only `read_state` and `write_state` touch it.
    State,
    /// An op computes it from earlier values.
    Op(Op),
}

/// One step of a function.
#[derive(Debug, Clone, PartialEq)]
pub struct Value {
    /// Its identifier, unique in a finished function.
    pub name: String,
    /// Its type. `write_state`, which has no result, carries the state's.
    pub ty: Type,
    /// Where it comes from.
    pub definition: Definition,
    /// The tag set by [`Builder::set_origin`](crate::Builder::set_origin).
    pub origin: Option<usize>,
}

impl Value {
    /// The op that computes the value, unless it is a port.
    pub fn op(&self) -> Option<&Op> {
        match &self.definition {
            Definition::Op(op) => Some(op),
            _ => None,
        }
    }

    /// The data of a `const`.
    pub fn constant(&self) -> Option<&Tensor> {
        match self.op() {
            Some(Op::Const { val }) => Some(val),
            _ => None,
        }
    }
}

/// An input, a state or an output of a function.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Port<'a> {
    /// The name that callers bind it by.
    pub name: &'a str,
    /// Its type.
    pub ty: &'a Type,
    /// Its value inside the function.
    pub var: Var,
}

/// A well-typed function, made by a [`Builder`](crate::Builder).
#[derive(Debug, Clone, PartialEq)]
pub struct Function {
    pub(crate) name: String,
    pub(crate) values: Vec<Value>,
    pub(crate) outputs: Vec<Var>,
}

impl Function {
    /// The function's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Every value, each after those that it reads.
    pub fn values(&self) -> &[Value] {
        &self.values
    }

    /// The value that `var` stands for.
    pub fn value(&self, var: Var) -> &Value {
        &self.values[var.0]
    }

    /// The inputs, in declared order.
    pub fn inputs(&self) -> Vec<Port<'_>> {
        self.ports(&Definition::Input)
    }

    /// The states, in declared order.
    pub fn states(&self) -> Vec<Port<'_>> {
        self.ports(&Definition::State)
    }

    /// The outputs, in declared order.
    pub fn outputs(&self) -> Vec<Port<'_>> {
        self.outputs.iter().map(|&var| self.port(var)).collect()
    }

    fn ports(&self, definition: &Definition) -> Vec<Port<'_>> {
        let vars = (0..self.values.len()).map(Var);
        let ports = vars.filter(|&var| self.value(var).definition == *definition);
        ports.map(|var| self.port(var)).collect()
    }

    fn port(&self, var: Var) -> Port<'_> {
        let Value { name, ty, .. } = self.value(var);
        Port { name, ty, var }
    }
}

/// One or more functions that share their weights. The first is the default.
#[derive(Debug, Clone, PartialEq)]
pub struct Program {
    functions: Vec<Function>,
}

impl Program {
    /// A program of `functions`, which need distinct names.
    pub fn new(functions: Vec<Function>) -> Result<Self> {
        require!(!functions.is_empty(), "a program needs a function");
        for (index, Function { name, .. }) in functions.iter().enumerate() {
            let is_new = functions[..index]
                .iter()
                .all(|earlier| earlier.name != *name);
            require!(is_new, "two functions are called '{name}'");
        }
        Ok(Self { functions })
    }

    /// The functions, in the order given.
    pub fn functions(&self) -> &[Function] {
        &self.functions
    }
}

impl From<Function> for Program {
    fn from(function: Function) -> Self {
        Self {
            functions: vec![function],
        }
    }
}
