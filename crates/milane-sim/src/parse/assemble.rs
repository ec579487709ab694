//! What Apple's loader does with a parsed function: resolves names, and compares each declared
//! type with the inferred one.

use std::collections::{HashMap, HashSet};

use milane_mil::listing::{Binding, Declared, Listing, Statement};
use milane_mil::{Argument, Builder, Function, Literal, Op, Type, Var, is_legal_name};

use crate::{Result, require};

/// The function that `listing` holds. `shape_of` gives the shapes of its flexible inputs.
pub(crate) fn assemble(
    listing: &Listing,
    shape_of: &dyn Fn(&str) -> Option<Vec<usize>>,
) -> Result<Function> {
    let mut scope = Scope {
        builder: Builder::new(&listing.name),
        names: HashMap::new(),
    };
    for (name, declared) in &listing.inputs {
        scope
            .input(name, declared, shape_of)
            .map_err(|why| format!("input '{name}': {why}"))?;
    }
    for statement in &listing.statements {
        scope
            .statement(statement)
            .map_err(|why| format!("'{}': {why}", statement.name))?;
    }
    let (mut outputs, mut returned) = (Vec::new(), HashSet::new());
    for name in &listing.outputs {
        let output = scope.result(name)?;
        require!(returned.insert(output), "'{name}' is returned twice");
        outputs.push(output);
    }
    scope
        .builder
        .finish_as_written(outputs)
        .map_err(|error| error.to_string())
}

struct Scope<'a> {
    builder: Builder,
    /// A `const` is a literal here, until an op wants it as a tensor.
    names: HashMap<&'a str, Argument>,
}

impl<'a> Scope<'a> {
    fn define(&mut self, name: &'a str, value: Argument) -> Result<()> {
        require!(is_legal_name(name), "the name is not legal");
        require!(
            self.names.insert(name, value).is_none(),
            "the name is defined twice"
        );
        Ok(())
    }

    fn input(
        &mut self,
        name: &'a str,
        declared: &Declared,
        shape_of: &dyn Fn(&str) -> Option<Vec<usize>>,
    ) -> Result<()> {
        let var = match declared {
            Declared::String => return Err("a string cannot be an input".into()),
            Declared::State(ty) => self.builder.state(name, ty.clone()),
            Declared::Tensor(dtype, extents) => {
                let fixed: Option<Vec<usize>> = extents.iter().copied().collect();
                let ty = Type::new(
                    *dtype,
                    fixed
                        .or_else(|| shape_of(name))
                        .ok_or("its shape is not known")?,
                );
                check_declared(declared, &(&ty).into())?;
                self.builder.input(name, ty)
            }
        };
        self.define(name, Argument::Var(var.map_err(|error| error.to_string())?))
    }

    fn statement(&mut self, statement: &'a Statement) -> Result<()> {
        let Statement { name, ty, op, .. } = statement;
        let arguments = self.arguments(statement)?;
        if let ("const", Some(declared), [(key, Argument::Literal(literal))]) =
            (op.as_str(), ty, &arguments[..])
            && key == "val"
        {
            check_declared(declared, &literal.into())?;
            return self.define(name, Argument::Literal(literal.clone()));
        }
        let op = Op::from_arguments(op, arguments, &mut self.builder)
            .map_err(|error| error.to_string())?;
        require!(
            ty.is_none() == matches!(op, Op::WriteState { .. }),
            "write_state, and no other op, has no result"
        );
        let var = self.builder.push(op).map_err(|error| error.to_string())?;
        let Some(declared) = ty else { return Ok(()) };
        check_declared(declared, &self.builder.ty(var).into())?;
        self.define(name, Argument::Var(var))?;
        self.builder
            .set_name(var, name)
            .map_err(|error| error.to_string())
    }

    fn arguments(&mut self, statement: &Statement) -> Result<Vec<(String, Argument)>> {
        let Statement {
            op,
            arguments,
            attributes,
            ..
        } = statement;
        if Op::takes_attributes(op) {
            require!(arguments.is_empty(), "{op} takes attributes, not arguments");
            return Ok(attributes
                .iter()
                .map(|(key, value)| (key.clone(), Argument::Literal(value.clone())))
                .collect());
        }
        require!(
            attributes.is_empty(),
            "{op} takes arguments, not attributes"
        );
        arguments
            .iter()
            .map(|(key, bindings)| Ok((key.clone(), self.argument(bindings)?)))
            .collect()
    }

    fn argument(&mut self, bindings: &[Binding]) -> Result<Argument> {
        if let [only] = bindings {
            return self.resolve(only);
        }
        let vars = bindings.iter().map(|binding| match self.resolve(binding)? {
            Argument::Var(var) => Ok(var),
            Argument::Literal(Literal::Tensor(tensor)) => Ok(self.builder.constant(tensor)),
            _ => Err("a tuple holds only tensors".into()),
        });
        vars.collect::<Result<_>>().map(Argument::Tuple)
    }

    fn resolve(&self, binding: &Binding) -> Result<Argument> {
        match binding {
            Binding::Literal(literal) => Ok(Argument::Literal(literal.clone())),
            Binding::Name(name) => self
                .names
                .get(name.as_str())
                .cloned()
                .ok_or_else(|| format!("{name:?} is not defined")),
        }
    }

    fn result(&self, name: &str) -> Result<Var> {
        match self.names.get(name) {
            Some(&Argument::Var(var))
                if self
                    .builder
                    .value(var)
                    .op()
                    .is_some_and(|op| !op.is_constant()) =>
            {
                Ok(var)
            }
            _ => Err(format!("output {name:?} is not the result of an op")),
        }
    }
}

fn check_declared(declared: &Declared, actual: &Declared) -> Result<()> {
    let agrees = match (declared, actual) {
        (Declared::Tensor(dtype, extents), Declared::Tensor(actual_dtype, shape)) => {
            let fits = extents
                .iter()
                .zip(shape)
                .all(|(extent, actual)| extent.is_none() || extent == actual);
            dtype == actual_dtype && extents.len() == shape.len() && fits
        }
        _ => declared == actual,
    };
    require!(agrees, "it is declared {declared} but is {actual}");
    Ok(())
}
