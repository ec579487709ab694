//! A node as its converter sees it: operands, attributes, and values known while importing.

use std::cell::Cell;

use milane_graph::{Builder, Dim, Error, Operand, Result};

use crate::import::Importer;
use crate::proto::{self, Kind};

/// Attributes by name, each with whether it has been read.
#[derive(Clone, Default)]
pub struct Attributes<'b>(Vec<(&'b str, &'b proto::Attribute, Cell<bool>)>);

impl<'b> Attributes<'b> {
    /// Those of `node`, with references replaced by the calling node's `arguments`.
    pub fn of(node: &'b proto::Node, arguments: &Self) -> Self {
        let resolve = |it: &'b proto::Attribute| {
            let value = if it.reference.is_empty() {
                it
            } else {
                arguments.get(&it.reference)?
            };
            Some((it.name.as_str(), value, Cell::new(false)))
        };
        Self(node.attributes.iter().filter_map(resolve).collect())
    }

    pub fn with_defaults(mut self, defaults: &'b [proto::Attribute]) -> Self {
        self.0.extend(
            defaults
                .iter()
                .map(|it| (it.name.as_str(), it, Cell::new(false))),
        );
        self
    }

    fn get(&self, name: &str) -> Option<&'b proto::Attribute> {
        let (_, attribute, is_read) = self.0.iter().find(|it| it.0 == name)?;
        is_read.set(true);
        Some(attribute)
    }
}

pub struct Node<'a, 'b> {
    pub importer: &'a Importer<'b>,
    pub attributes: Attributes<'b>,
    pub opset: i64,
    proto: &'b proto::Node,
    inputs: Vec<Option<Operand<'b>>>,
}

impl<'a, 'b> Node<'a, 'b> {
    pub fn new(
        importer: &'a Importer<'b>,
        proto: &'b proto::Node,
        inputs: Vec<Option<Operand<'b>>>,
        attributes: Attributes<'b>,
        opset: i64,
    ) -> Self {
        Self {
            importer,
            attributes,
            opset,
            proto,
            inputs,
        }
    }

    pub fn op_type(&self) -> &str {
        &self.proto.op_type
    }

    pub fn builder(&self) -> &'b Builder {
        self.importer.builder
    }

    pub fn output_count(&self) -> usize {
        self.proto.outputs.len()
    }

    /// Whether the model uses the optional output in `slot`.
    pub fn wants(&self, slot: usize) -> bool {
        self.proto
            .outputs
            .get(slot)
            .is_some_and(|name| !name.is_empty())
    }

    pub fn optional(&self, slot: usize) -> Option<Operand<'b>> {
        self.inputs.get(slot).copied().flatten()
    }

    pub fn input(&self, slot: usize) -> Result<Operand<'b>> {
        self.optional(slot)
            .ok_or_else(|| Error::Type(format!("input {slot} is missing")))
    }

    /// The first input.
    pub fn x(&self) -> Result<Operand<'b>> {
        self.input(0)
    }

    /// Every input of an op that takes one or more.
    pub fn all_inputs(&self) -> Result<Vec<Operand<'b>>> {
        (0..self.inputs.len().max(1))
            .map(|slot| self.input(slot))
            .collect()
    }

    /// The elements of an integer input, which may depend on named dimensions.
    pub fn sizes(&self, slot: usize) -> Result<Vec<Dim>> {
        self.importer.known.dims(self.input(slot)?)
    }

    /// A list that is the input in `slot` from some opset on, and the attribute `name` before.
    pub fn list(&self, slot: usize, name: &str) -> Result<Option<Vec<Dim>>> {
        match self.ints(name)? {
            Some(values) => Ok(Some(values.iter().map(Dim::from).collect())),
            None => self.optional(slot).map(|_| self.sizes(slot)).transpose(),
        }
    }

    /// [`Self::list`] for axes of a tensor of `rank`, which count from the end if negative.
    pub fn axes(&self, slot: usize, rank: usize) -> Result<Option<Vec<usize>>> {
        self.list(slot, "axes")?
            .map(|axes| distinct_axes(&axes, rank))
            .transpose()
    }

    /// The one element of an integer input.
    pub fn size(&self, slot: usize) -> Result<Dim> {
        only(self.sizes(slot)?, slot)
    }

    /// The one element of an integer input that depends on no named dimension.
    pub fn constant(&self, slot: usize) -> Result<i64> {
        value(&self.size(slot)?)
    }

    /// The elements of an optional input; none if it is absent.
    pub fn reals(&self, slot: usize) -> Result<Vec<f64>> {
        let numbers = self
            .optional(slot)
            .map(|input| self.importer.known.numbers(input));
        Ok(numbers
            .transpose()?
            .into_iter()
            .flatten()
            .map(|it| it.to_f64())
            .collect())
    }

    /// The one element of an input.
    pub fn real(&self, slot: usize) -> Result<f64> {
        only(self.reals(slot)?, slot)
    }

    fn attribute(&self, name: &str, kind: Kind) -> Result<Option<&'b proto::Attribute>> {
        let attribute = self.attributes.get(name);
        require!(
            attribute.is_none_or(|it| it.kind == kind as i32),
            "the attribute {name} must be of the kind {kind:?}"
        );
        Ok(attribute)
    }

    pub fn optional_int(&self, name: &str) -> Result<Option<i64>> {
        Ok(self.attribute(name, Kind::Int)?.map(|it| it.int))
    }

    pub fn int(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.optional_int(name)?.unwrap_or(default))
    }

    /// An attribute that counts something, and so is at least 1.
    pub fn count(&self, name: &str, default: Option<usize>) -> Result<usize> {
        match self.optional_int(name)? {
            Some(count) => positive(count, name),
            None => default.ok_or_else(|| missing(name)),
        }
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name, default.into())? != 0)
    }

    /// The attribute `axis`, for a tensor of `rank`.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        axis(self.int("axis", default)?, rank)
    }

    pub fn optional_float(&self, name: &str) -> Result<Option<f64>> {
        Ok(self.attribute(name, Kind::Float)?.map(|it| it.float.into()))
    }

    pub fn float(&self, name: &str, default: f32) -> Result<f64> {
        Ok(self.optional_float(name)?.unwrap_or(default.into()))
    }

    pub fn ints(&self, name: &str) -> Result<Option<&'b [i64]>> {
        Ok(self.attribute(name, Kind::Ints)?.map(|it| &it.ints[..]))
    }

    pub fn floats(&self, name: &str) -> Result<Option<&'b [f32]>> {
        Ok(self.attribute(name, Kind::Floats)?.map(|it| &it.floats[..]))
    }

    pub fn text(&self, name: &str) -> Result<Option<&'b str>> {
        self.attribute(name, Kind::Text)?
            .map(|it| text(&it.text))
            .transpose()
    }

    pub fn texts(&self, name: &str) -> Result<Option<Vec<&'b str>>> {
        let attribute = self.attribute(name, Kind::Texts)?;
        attribute
            .map(|it| it.texts.iter().map(|it| text(it)).collect())
            .transpose()
    }

    /// An attribute that is one of `options`; the first by default.
    pub fn choice(&self, name: &str, options: &[&'static str]) -> Result<&'static str> {
        let given = self.text(name)?.unwrap_or(options[0]);
        let found = options.iter().find(|option| **option == given).copied();
        found
            .ok_or_else(|| Error::Type(format!("{name} must be one of {options:?}, not {given:?}")))
    }

    pub fn tensor(&self, name: &str) -> Result<Option<Operand<'b>>> {
        let tensor = self
            .attribute(name, Kind::Tensor)?
            .and_then(|it| it.tensor.as_deref());
        tensor
            .map(|tensor| self.importer.constant(tensor))
            .transpose()
    }

    pub fn graph(&self, name: &str) -> Result<&'b proto::Graph> {
        let graph = self
            .attribute(name, Kind::Graph)?
            .and_then(|it| it.graph.as_deref());
        graph.ok_or_else(|| missing(name))
    }

    /// Marks attributes that cannot change the result for the types that are supported.
    pub fn ignore(&self, names: &[&str]) {
        names.iter().for_each(|name| _ = self.attributes.get(name));
    }

    /// An attribute that no converter read might change the result, so it is refused.
    pub fn check_all_read(&self) -> Result<()> {
        match self.attributes.0.iter().find(|it| !it.2.get()) {
            Some((name, ..)) => Err(Error::NotSupported(format!(
                "the attribute {name:?} is not supported"
            ))),
            None => Ok(()),
        }
    }
}

pub fn missing(attribute: &str) -> Error {
    Error::Type(format!("the attribute {attribute} is missing"))
}

fn text(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|cause| Error::Type(format!("an attribute's text: {cause}")))
}

fn only<T>(mut values: Vec<T>, slot: usize) -> Result<T> {
    require!(
        values.len() == 1,
        "input {slot} must have one element, not {}",
        values.len()
    );
    Ok(values.remove(0))
}

pub fn positive(count: i64, name: &str) -> Result<usize> {
    require!(
        (1..=i32::MAX.into()).contains(&count),
        "{name} must be from 1 to 2³¹ - 1, not {count}"
    );
    Ok(count as usize)
}

/// The value of a dimension that cannot be left open.
pub fn value(dim: &Dim) -> Result<i64> {
    dim.value().ok_or_else(|| {
        Error::NotSupported(format!(
            "it needs the value of {dim}: give that dimension a size"
        ))
    })
}

/// The size of a dimension that cannot be left open.
pub fn fixed(dim: &Dim) -> Result<usize> {
    let size = value(dim)?;
    size.try_into()
        .map_err(|_| Error::Type(format!("the size {size} is negative")))
}

pub fn axis(axis: i64, rank: usize) -> Result<usize> {
    let rank = rank as i64;
    require!(
        (-rank..rank).contains(&axis),
        "a tensor of rank {rank} has no axis {axis}"
    );
    Ok(axis.rem_euclid(rank) as usize)
}

pub fn distinct_axes(axes: &[Dim], rank: usize) -> Result<Vec<usize>> {
    let mut found = Vec::new();
    for it in axes {
        let axis = axis(value(it)?, rank)?;
        require!(!found.contains(&axis), "axis {axis} is named twice");
        found.push(axis);
    }
    Ok(found)
}
