//! Predictions on arrays: strided inputs, output backings, and the arrays that Core ML allocates.

use std::collections::{HashMap, HashSet};

use milane_apple::Surface;
use milane_apple::coreml::driver::{self, Element, Error, Layout, Returned};
use milane_kernels::{Aligned, Pool, StridedCopy, View, convert};
use milane_mil::{DType, Type};

use super::session::{Given, Session};
use super::simulated;
use crate::eval::{allocate, element};
use crate::{Failure, Result, Rule, Settings, require};

/// The elements to which the Neural Engine pads a row of an array that it allocates.
const ROW_ELEMENTS: usize = 32;

pub(super) struct Array {
    memory: Surface,
    layout: Layout,
}

impl Array {
    pub fn new(memory: &Surface, layout: &Layout) -> Result<Self> {
        let Layout { shape, strides, .. } = layout;
        require!(
            !shape.is_empty() && !shape.contains(&0) && shape.len() == strides.len(),
            "shape {shape:?} with strides {strides:?} is no array"
        );
        require!(
            layout.span() <= memory.size(),
            "the array takes {} bytes of {}",
            layout.span(),
            memory.size()
        );
        Ok(Self {
            memory: memory.clone(),
            layout: layout.clone(),
        })
    }
}

impl driver::Array for Array {
    fn memory(&self) -> &Surface {
        &self.memory
    }

    fn layout(&self) -> &Layout {
        &self.layout
    }
}

fn type_of(layout: &Layout) -> Type {
    let dtype = match layout.element {
        Element::F16 => DType::F16,
        Element::F32 => DType::F32,
        Element::I32 => DType::I32,
    };
    Type::new(dtype, layout.shape.clone())
}

fn view(layout: &Layout) -> View {
    let strides = layout.strides.iter().map(|&stride| stride as isize);
    View {
        offset: 0,
        strides: strides.collect(),
    }
}

/// Writes dense elements into memory of `layout`.
fn scatter(dense: &[u8], layout: &Layout, target: &mut [u8]) {
    let Layout { element, shape, .. } = layout;
    StridedCopy::new(element.size(), shape, &View::dense(shape), &view(layout)).run(
        Pool::serial(),
        dense,
        target,
    );
}

/// The elements of an array with gaps, densely. `None` if it has none.
fn gathered(layout: &Layout, bytes: &[u8]) -> Result<Option<Aligned>> {
    if *layout == Layout::dense(layout.element, &layout.shape) {
        return Ok(None);
    }
    let mut dense = allocate(type_of(layout).byte_len())?;
    StridedCopy::gather(layout.element.size(), &layout.shape, &view(layout)).run(
        Pool::serial(),
        bytes,
        &mut dense,
    );
    Ok(Some(dense))
}

/// An output, in an array of Core ML's own. Its padding holds NaNs.
fn allocated(output: &Given, settings: &Settings) -> Result<(Layout, Aligned)> {
    let kind = match output.ty.dtype {
        DType::F16 if !settings.has(Rule::WidenOutputs) => Element::F16,
        DType::I32 => Element::I32,
        _ => Element::F32,
    };
    let row = if settings.has(Rule::StrideOutputs) {
        ROW_ELEMENTS
    } else {
        1
    };
    let layout = Layout::padded(kind, &output.ty.shape, row);
    let (ty, mut bytes) = (type_of(&layout), allocate(layout.span())?);
    let mut dense = allocate(ty.byte_len())?;
    convert(
        ty.elements(),
        element(output.ty.dtype),
        output.bytes,
        element(ty.dtype),
        &mut dense,
    );
    bytes.fill(0xff);
    scatter(&dense, &layout, &mut bytes);
    Ok((layout, bytes))
}

type Inputs<'a> = [(&'a str, &'a dyn driver::Array)];
type Outputs<'a> = [(&'a str, Option<&'a dyn driver::Array>)];

/// What became of one output.
enum Made {
    Backed,
    Allocated(Layout, Aligned),
}

impl driver::Model for Session {
    fn predict(
        &mut self,
        inputs: &Inputs,
        outputs: &Outputs,
        receive: &mut dyn FnMut(usize, Returned<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let failed = |why: String| Error::Predict(simulated(&why));
        let made = self.run_on_arrays(inputs, outputs).map_err(failed)?;
        let largest = made.iter().map(|made| match made {
            Made::Allocated(_, bytes) if self.machine.settings.has(Rule::AliasOutputs) => {
                bytes.len()
            }
            _ => 0,
        });
        let mut shared = allocate(largest.max().unwrap_or(0)).map_err(failed)?;
        for (position, made) in made.iter().enumerate() {
            let Made::Allocated(layout, bytes) = made else {
                receive(position, Returned::Backing)?;
                continue;
            };
            let bytes = shared.get_mut(..bytes.len()).map_or(&bytes[..], |shared| {
                shared.copy_from_slice(bytes);
                shared
            });
            receive(position, Returned::Other { layout, bytes })?;
        }
        Ok(())
    }
}

impl Session {
    fn run_on_arrays(&mut self, inputs: &Inputs, outputs: &Outputs) -> Result<Vec<Made>> {
        let mut bound: HashSet<_> = inputs
            .iter()
            .map(|(_, array)| array.memory().id())
            .collect();
        for (name, backing) in outputs {
            if let Some(id) = backing.map(|array| array.memory().id()) {
                require!(bound.insert(id), "the backing of {name} is bound twice");
            }
        }
        let guards: Vec<_> = inputs
            .iter()
            .map(|(_, array)| array.memory().read())
            .collect();
        let copies = inputs
            .iter()
            .zip(&guards)
            .map(|((_, array), bytes)| gathered(array.layout(), bytes));
        let copies = copies.collect::<Result<Vec<_>>>()?;
        let given = inputs
            .iter()
            .zip(&guards)
            .zip(&copies)
            .map(|(((name, array), own), copy)| {
                let ty = type_of(array.layout());
                let bytes = &copy.as_deref().unwrap_or(own)[..ty.byte_len()];
                Given { name, ty, bytes }
            });

        let settings = self.machine.settings.clone();
        let takes_backings = self.is_static() && !settings.has(Rule::DeclineBackings);
        let is_stale = self.machine.suffers(Failure::StaleResult);
        let mut made: Vec<_> = outputs.iter().map(|_| None).collect();
        let positions: HashMap<_, _> = outputs
            .iter()
            .map(|output| output.0)
            .zip(0usize..)
            .collect();
        self.run(0, &given.collect::<Vec<_>>(), &mut |output| {
            let Some(&position) = positions.get(output.name) else {
                return Ok(());
            };
            let backing = outputs[position].1;
            let fits = backing.is_none_or(|array| type_of(array.layout()) == output.ty);
            require!(fits, "the backing of {} is not {}", output.name, output.ty);
            made[position] = Some(match backing.filter(|_| takes_backings) {
                Some(_) if is_stale => Made::Backed,
                Some(array) => {
                    scatter(output.bytes, array.layout(), &mut array.memory().write());
                    Made::Backed
                }
                None => {
                    let (layout, mut bytes) = allocated(&output, &settings)?;
                    if is_stale {
                        bytes.fill(0);
                    }
                    Made::Allocated(layout, bytes)
                }
            });
            Ok(())
        })?;
        let named = made.into_iter().zip(outputs);
        named
            .map(|(made, (name, _))| made.ok_or_else(|| format!("there is no output {name}")))
            .collect()
    }
}
