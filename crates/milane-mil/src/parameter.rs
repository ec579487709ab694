//! Conversion between an op's typed fields and MIL's keyword arguments.

use crate::{Builder, DType, GeluMode, PadMode, PadType, ScatterMode, Tensor, Var};

/// A value written out in the program.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Literal {
    /// Numbers or booleans.
    Tensor(Tensor),
    /// Text, such as a padding mode.
    String(String),
}

/// What a keyword argument binds.
#[derive(Debug, Clone, PartialEq)]
pub enum Argument {
    /// A value of the function.
    Var(Var),
    /// Several values, as `concat` takes.
    Tuple(Vec<Var>),
    /// A constant.
    Literal(Literal),
}

/// The type of one field of an op.
pub(crate) trait Parameter: Sized {
    fn to_argument(&self) -> Option<Argument>;

    /// The error completes the sentence "parameter 'x' ...".
    fn from_argument(argument: Argument, builder: &mut Builder) -> Result<Self, String>;

    /// What an omitted argument means, if it may be omitted.
    fn omitted() -> Option<Self> {
        None
    }

    fn for_each_var(&mut self, _visit: &mut dyn FnMut(&mut Var)) {}
}

impl<T: Parameter> Parameter for Option<T> {
    fn to_argument(&self) -> Option<Argument> {
        self.as_ref().and_then(T::to_argument)
    }

    fn from_argument(argument: Argument, builder: &mut Builder) -> Result<Self, String> {
        T::from_argument(argument, builder).map(Some)
    }

    fn omitted() -> Option<Self> {
        Some(None)
    }

    fn for_each_var(&mut self, visit: &mut dyn FnMut(&mut Var)) {
        if let Some(inner) = self {
            inner.for_each_var(visit);
        }
    }
}

impl Parameter for Var {
    fn to_argument(&self) -> Option<Argument> {
        Some(Argument::Var(*self))
    }

    fn from_argument(argument: Argument, builder: &mut Builder) -> Result<Self, String> {
        match argument {
            Argument::Var(var) => Ok(var),
            Argument::Literal(Literal::Tensor(tensor)) => Ok(builder.constant(tensor)),
            _ => Err("must be one tensor".into()),
        }
    }

    fn for_each_var(&mut self, visit: &mut dyn FnMut(&mut Var)) {
        visit(self);
    }
}

impl Parameter for Vec<Var> {
    fn to_argument(&self) -> Option<Argument> {
        Some(Argument::Tuple(self.clone()))
    }

    fn from_argument(argument: Argument, builder: &mut Builder) -> Result<Self, String> {
        match argument {
            Argument::Tuple(vars) => Ok(vars),
            single => Ok(vec![Var::from_argument(single, builder)?]),
        }
    }

    fn for_each_var(&mut self, visit: &mut dyn FnMut(&mut Var)) {
        self.iter_mut().for_each(visit);
    }
}

impl Parameter for Tensor {
    fn to_argument(&self) -> Option<Argument> {
        Some(Argument::Literal(Literal::Tensor(self.clone())))
    }

    fn from_argument(argument: Argument, _: &mut Builder) -> Result<Self, String> {
        match argument {
            Argument::Literal(Literal::Tensor(tensor)) => Ok(tensor),
            _ => Err("must be a constant tensor".into()),
        }
    }
}

fn constant_values(argument: Argument, dtype: DType, rank: usize) -> Result<Vec<f64>, String> {
    match argument {
        Argument::Literal(Literal::Tensor(t)) if t.ty().dtype == dtype && t.ty().rank() == rank => {
            Ok(t.values().collect())
        }
        _ => Err(format!("must be a constant {dtype} of rank {rank}")),
    }
}

/// Scalars and lists of a Rust type that MIL stores as `$dtype`.
macro_rules! numeric_parameter {
    ($type:ty, $dtype:expr, $from_f64:expr) => {
        impl Parameter for $type {
            fn to_argument(&self) -> Option<Argument> {
                Tensor::scalar($dtype, (*self).into()).to_argument()
            }

            fn from_argument(argument: Argument, _: &mut Builder) -> Result<Self, String> {
                Ok($from_f64(constant_values(argument, $dtype, 0)?[0]))
            }
        }

        impl Parameter for Vec<$type> {
            fn to_argument(&self) -> Option<Argument> {
                Tensor::list($dtype, [self.len()], self.iter().map(|&v| v.into())).to_argument()
            }

            fn from_argument(argument: Argument, _: &mut Builder) -> Result<Self, String> {
                Ok(constant_values(argument, $dtype, 1)?
                    .into_iter()
                    .map($from_f64)
                    .collect())
            }
        }
    };
}
numeric_parameter!(i32, DType::I32, |value: f64| value as i32);
numeric_parameter!(bool, DType::Bool, |value: f64| value != 0.0);

/// Enums that MIL passes as strings.
macro_rules! string_parameter {
    ($($type:ty),+) => {$(
        impl Parameter for $type {
            fn to_argument(&self) -> Option<Argument> {
                Some(Argument::Literal(Literal::String(self.name().into())))
            }

            fn from_argument(argument: Argument, _: &mut Builder) -> Result<Self, String> {
                let Argument::Literal(Literal::String(text)) = argument else {
                    return Err("must be a constant string".into());
                };
                Self::from_name(&text).ok_or_else(|| format!("cannot be {text:?}"))
            }
        }
    )+};
}
string_parameter!(DType, GeluMode, PadMode, PadType, ScatterMode);
