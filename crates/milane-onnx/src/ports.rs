//! The types of a model's inputs.

use std::collections::{BTreeSet, HashMap, HashSet};

use milane_graph::{Array, Dim, Error, MAX_ELEMENTS, Result, Sizes, Type};

use crate::proto;
use crate::tensor::data_type;

/// The inputs that the graph will have. One with an initializer is a constant unless it is given.
pub fn input_types<'m>(
    graph: &'m proto::Graph,
    sizes: &Sizes,
    given: &[(&str, &Array)],
) -> Result<Vec<(&'m proto::Port, Type)>> {
    let constants: HashSet<_> = graph.initializers.iter().map(|it| &it.name).collect();
    let arrays: HashMap<_, _> = given.iter().copied().collect();
    let array = |name: &str| arrays.get(name).copied();
    let is_input =
        |port: &&proto::Port| !constants.contains(&port.name) || array(&port.name).is_some();
    let ports: Vec<_> = graph.inputs.iter().filter(is_input).collect();
    let port_names: BTreeSet<_> = ports.iter().map(|port| port.name.as_str()).collect();
    for (name, _) in given {
        require!(
            port_names.contains(name),
            "it has no input {name:?}; name the arrays after its inputs, {:?}",
            Vec::from_iter(&port_names)
        );
    }
    let shapes = ports
        .iter()
        .filter_map(|port| port.tensor()?.shape.as_ref());
    let names: HashSet<_> = shapes
        .flat_map(|it| &it.dims)
        .map(|dim| dim.name.as_str())
        .collect();
    let mut used = BTreeSet::new();
    let mut inputs = Vec::new();
    for &port in &ports {
        let name = &port.name;
        let in_input = |cause: Error| Error::Type(format!("the input {name:?}: {cause}"));
        let declared = declared_type(port, &names, array(name)).map_err(in_input)?;
        for dim in &declared.shape {
            dim.visit_names(&mut |name, _| _ = used.insert(name.to_owned()));
        }
        let ty = match array(name) {
            Some(array) => fitting(array, &declared).map_err(in_input)?,
            None if given.is_empty() => declared.bind(sizes),
            None => {
                return Err(Error::Type(format!(
                    "the input {name:?}, {declared}, is missing"
                )));
            }
        };
        inputs.push((port, ty));
    }
    if let Some(name) = sizes.keys().find(|name| !used.contains(*name)) {
        return Err(Error::Type(format!(
            "no input has a dimension named {name:?}, only {:?}",
            Vec::from_iter(used)
        )));
    }
    Ok(inputs)
}

fn declared_type(port: &proto::Port, names: &HashSet<&str>, given: Option<&Array>) -> Result<Type> {
    let refusal = |cause: &str| Error::NotSupported(cause.to_owned());
    let tensor = port
        .tensor()
        .ok_or_else(|| refusal("only tensors are supported"))?;
    let dtype = data_type(tensor.element)?;
    let Some(shape) = &tensor.shape else {
        let array =
            given.ok_or_else(|| refusal("its rank is not declared, so it must be given"))?;
        return Ok(array.ty().with_dtype(dtype));
    };
    let dim = |(axis, dim): (usize, &proto::Dimension)| match (dim.size, dim.name.as_str()) {
        (Some(size @ 0..), _) => size.into(),
        (_, "" | "?") => Dim::named(&format!("{}[{axis}]", port.name), MAX_ELEMENTS),
        (_, name) => sum_of_products(name, names).unwrap_or_else(|| Dim::named(name, MAX_ELEMENTS)),
    };
    Ok(Type::new(dtype, shape.dims.iter().enumerate().map(dim)))
}

/// Exporters write a derived dimension as text, such as `past + 2*new`, in the other `names`.
fn sum_of_products(text: &str, names: &HashSet<&str>) -> Option<Dim> {
    let factor = |word: &str| match word.trim() {
        name if names.contains(name) => Some(Dim::named(name, MAX_ELEMENTS)),
        number => number.parse::<i32>().ok().map(Dim::from),
    };
    let product = |term: &str| {
        term.split('*')
            .try_fold(Dim::from(1), |all, it| Some(all * factor(it)?))
    };
    let mut terms = text.split('+').filter(|_| text.len() <= 256).peekable();
    terms.peek()?;
    terms.try_fold(Dim::from(0), |sum, term| Some(sum + product(term)?))
}

/// Like ONNX Runtime, this does not ask that dimensions of one name agree: exporters reuse names.
fn fitting(array: &Array, declared: &Type) -> Result<Type> {
    let ty = array.ty();
    let agrees = |(dim, size): (&Dim, &Dim)| dim.fixed().is_none() || dim == size;
    require!(
        ty.dtype == declared.dtype
            && ty.rank() == declared.rank()
            && declared.shape.iter().zip(&ty.shape).all(agrees),
        "it must be {declared}, not {ty}"
    );
    Ok(ty.clone())
}
