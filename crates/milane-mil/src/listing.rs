//! A function as MIL's file formats hold it: named statements with keyword arguments.
//!
//! The text and protobuf writers print a [`Listing`], and parsers of either form return one.

use std::collections::HashMap;

use crate::name::free_prefix;
use crate::{Argument, DType, Function, Literal, Op, Type};

/// The type written beside a name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Declared {
    /// A tensor, with `None` for a flexible extent.
    Tensor(DType, Vec<Option<usize>>),
    /// A state that holds a tensor.
    State(Type),
    /// Text.
    String,
}

impl From<&Type> for Declared {
    fn from(ty: &Type) -> Self {
        Self::Tensor(ty.dtype, ty.shape.iter().copied().map(Some).collect())
    }
}

impl From<&Literal> for Declared {
    fn from(literal: &Literal) -> Self {
        match literal {
            Literal::Tensor(tensor) => tensor.ty().into(),
            Literal::String(_) => Self::String,
        }
    }
}

/// What an argument refers to.
#[derive(Debug, Clone, PartialEq)]
pub enum Binding {
    /// An input or an earlier result.
    Name(String),
    /// A value written in place.
    Literal(Literal),
}

/// One op.
#[derive(Debug, Clone, PartialEq)]
pub struct Statement {
    /// The name of the result.
    pub name: String,
    /// The type of the result. `write_state` has none.
    pub ty: Option<Declared>,
    /// The op's name in MIL.
    pub op: String,
    /// Keyword arguments.
    pub arguments: Vec<(String, Vec<Binding>)>,
    /// Attributes other than `name`.
    pub attributes: Vec<(String, Literal)>,
}

/// One function.
#[derive(Debug, Clone, PartialEq)]
pub struct Listing {
    /// The function's name.
    pub name: String,
    /// Inputs and states.
    pub inputs: Vec<(String, Declared)>,
    /// The body.
    pub statements: Vec<Statement>,
    /// The names returned.
    pub outputs: Vec<String>,
}

impl From<&Function> for Listing {
    /// Every parameter becomes a named constant, the form that all of Apple's compilers accept.
    fn from(function: &Function) -> Self {
        let inputs = function
            .inputs()
            .into_iter()
            .map(|port| (port.name.into(), port.ty.into()));
        let states = function.states().into_iter();
        let states = states.map(|port| (port.name.into(), Declared::State(port.ty.clone())));
        let mut body = Body {
            function,
            prefix: free_prefix(
                "p",
                function.values().iter().map(|value| value.name.as_str()),
            ),
            parameters: HashMap::new(),
            statements: Vec::new(),
        };
        for value in function.values() {
            if let Some(op) = value.op() {
                body.push(&value.name, &value.ty, op);
            }
        }
        Self {
            name: function.name().into(),
            inputs: inputs.chain(states).collect(),
            statements: body.statements,
            outputs: function
                .outputs()
                .iter()
                .map(|port| port.name.into())
                .collect(),
        }
    }
}

struct Body<'a> {
    function: &'a Function,
    prefix: String,
    /// Small parameters that already have a statement.
    parameters: HashMap<Literal, String>,
    statements: Vec<Statement>,
}

impl Body<'_> {
    fn push(&mut self, name: &str, ty: &Type, op: &Op) {
        let (mut arguments, mut attributes) = (Vec::new(), Vec::new());
        for (key, argument) in op.arguments() {
            let name_of = |var| self.function.value(var).name.clone();
            let names = match argument {
                Argument::Literal(literal) if Op::takes_attributes(op.name()) => {
                    attributes.push((key.into(), literal));
                    continue;
                }
                Argument::Literal(literal) => vec![self.parameter(literal)],
                Argument::Var(var) => vec![name_of(var)],
                Argument::Tuple(vars) => vars.into_iter().map(name_of).collect(),
            };
            arguments.push((key.into(), names.into_iter().map(Binding::Name).collect()));
        }
        let ty = (!matches!(op, Op::WriteState { .. })).then(|| ty.into());
        self.statements.push(Statement {
            name: name.into(),
            ty,
            op: op.name().into(),
            arguments,
            attributes,
        });
    }

    fn parameter(&mut self, literal: Literal) -> String {
        let is_small = !matches!(&literal, Literal::Tensor(tensor) if tensor.bytes().len() > 64);
        if is_small && let Some(name) = self.parameters.get(&literal) {
            return name.clone();
        }
        let name = format!("{}{}", self.prefix, self.statements.len());
        if is_small {
            self.parameters.insert(literal.clone(), name.clone());
        }
        self.statements.push(Statement {
            name: name.clone(),
            ty: Some((&literal).into()),
            op: "const".into(),
            arguments: Vec::new(),
            attributes: vec![("val".into(), literal)],
        });
        name
    }
}
