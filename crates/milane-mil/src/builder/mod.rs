//! Making a function, one checked op at a time.

mod finish;
mod movement;
mod ops;

use std::collections::HashMap;

use crate::error::require;
use crate::{DType, Definition, Error, Op, Result, Tensor, Type, Value, Var, infer, is_legal_name};

pub use ops::{Operand, Window};

/// Makes a [`Function`](crate::Function). Each op is checked, and its result's type inferred, as it is added.
///
/// A [`Var`] belongs to the builder that returned it.
#[derive(Debug, Clone)]
pub struct Builder {
    name: String,
    values: Vec<Value>,
    outputs: Vec<Var>,
    names: HashMap<String, Var>,
    constants: HashMap<ConstantKey, Var>,
    origin: Option<usize>,
}

/// Small constants are shared by value, large ones by address.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum ConstantKey {
    Small(Tensor),
    Large(Type, usize),
}

impl Builder {
    /// Starts a function. A program with one function calls it `main`.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            values: Vec::new(),
            outputs: Vec::new(),
            names: HashMap::new(),
            constants: HashMap::new(),
            origin: None,
        }
    }

    /// Declares an input.
    pub fn input(&mut self, name: &str, ty: Type) -> Result<Var> {
        self.port(name, ty, Definition::Input)
    }

    /// Declares a state, for [`read_state`](Self::read_state) and [`write_state`](Self::write_state).
    pub fn state(&mut self, name: &str, ty: Type) -> Result<Var> {
        self.port(name, ty, Definition::State)
    }

    /// Returns `x` under `name`. An input, a constant or another output is first copied by an op
    /// of its own, as Apple's compilers demand.
    pub fn output(&mut self, name: &str, x: Var) -> Result<()> {
        let value = self.value(x);
        let is_fresh = value.name.is_empty() && !self.is_constant(x);
        let x = if is_fresh { x } else { self.copy(x)? };
        self.set_name(x, name)?;
        self.outputs.push(x);
        Ok(())
    }

    /// Adds a constant, or finds the one that already holds this data.
    pub fn constant(&mut self, tensor: Tensor) -> Var {
        let key = match tensor.bytes().len() {
            0..=256 => ConstantKey::Small(tensor.clone()),
            _ => ConstantKey::Large(tensor.ty().clone(), tensor.bytes().as_ptr().addr()),
        };
        if let Some(&var) = self.constants.get(&key) {
            return var;
        }
        let var = self.define(
            tensor.ty().clone(),
            Definition::Op(Op::Const { val: tensor }),
        );
        self.constants.insert(key, var);
        var
    }

    /// A constant of rank 0.
    pub fn scalar(&mut self, dtype: DType, value: f64) -> Var {
        self.constant(Tensor::scalar(dtype, value))
    }

    /// Adds any op, exactly as given.
    pub fn push(&mut self, op: Op) -> Result<Var> {
        let ty = infer::result_type(&op, &self.values).map_err(|cause| Error::Op {
            op: op.name().into(),
            cause,
        })?;
        Ok(self.define(ty, Definition::Op(op)))
    }

    /// Tags the ops added from now on, for example with the graph node that they compute.
    pub fn set_origin(&mut self, origin: Option<usize>) {
        self.origin = origin;
    }

    /// What `x` stands for.
    pub fn value(&self, x: Var) -> &Value {
        &self.values[x.0]
    }

    /// The type of `x`.
    pub fn ty(&self, x: Var) -> &Type {
        &self.value(x).ty
    }

    /// The shape of `x`.
    pub fn shape(&self, x: Var) -> &[usize] {
        &self.ty(x).shape
    }

    /// The element type of `x`.
    pub fn dtype(&self, x: Var) -> DType {
        self.ty(x).dtype
    }

    /// Whether `x` is a `const` or a `constexpr_` op.
    pub fn is_constant(&self, x: Var) -> bool {
        self.value(x).op().is_some_and(Op::is_constant)
    }

    /// Gives `x` an identifier in place of a generated one.
    pub fn set_name(&mut self, x: Var, name: &str) -> Result<()> {
        require!(is_legal_name(name), "{name:?} is not a legal MIL name");
        require!(!self.names.contains_key(name), "'{name}' is defined twice");
        self.names.insert(name.into(), x);
        self.values[x.0].name = name.into();
        Ok(())
    }

    fn port(&mut self, name: &str, ty: Type, definition: Definition) -> Result<Var> {
        ty.check()
            .map_err(|cause| format!("port {name:?}: {cause}"))?;
        let var = self.define(ty, definition);
        self.set_name(var, name)?;
        Ok(var)
    }

    fn define(&mut self, ty: Type, definition: Definition) -> Var {
        self.values.push(Value {
            name: String::new(),
            ty,
            definition,
            origin: self.origin,
        });
        Var(self.values.len() - 1)
    }

    /// `identity` will not do: of a constant it fails to load.
    fn copy(&mut self, x: Var) -> Result<Var> {
        match self.dtype(x) {
            DType::F16 | DType::F32 | DType::I32 => self.mul(x, 1.0),
            _ => self.push(Op::Reshape {
                x,
                shape: ops::ints(self.shape(x)),
            }),
        }
    }
}
