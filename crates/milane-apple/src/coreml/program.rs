//! A loaded model, and one prediction with it.

use std::collections::HashSet;
use std::sync::Arc;

use milane_graph::{Buffer, DataType, Error, Result, Role, Type};
use milane_mil::{
    DType,
    lower::{Feature, Lowered},
};
use parking_lot::Mutex;

use super::{
    CoreMl,
    cache::Compiled,
    driver::{Array, Element, Layout, Model, Returned},
    tensor::Tensor,
};

pub(super) struct Program {
    backend: CoreMl,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    session: Mutex<Session>,
    _compiled: Option<Compiled>,
}

/// A port of the model. A graph's port that is unread or empty has none.
struct Port {
    /// Its position among the graph's ports.
    position: usize,
    name: String,
    layout: Layout,
}

struct Session {
    model: Box<dyn Model>,
    /// For each input, a copy in the model's type, made when a tensor first needs one.
    staging: Vec<Option<Tensor>>,
}

impl Program {
    pub(super) fn new(
        backend: CoreMl,
        lowered: &Lowered,
        model: Box<dyn Model>,
        compiled: Option<Compiled>,
    ) -> Result<Self> {
        let (inputs, outputs) = (ports(&lowered.inputs)?, ports(&lowered.outputs)?);
        let session = Mutex::new(Session {
            model,
            staging: inputs.iter().map(|_| None).collect(),
        });
        Ok(Self {
            backend,
            inputs,
            outputs,
            session,
            _compiled: compiled,
        })
    }

    /// The tensor's own array if Core ML can read that, or else that of a copy.
    fn input(
        &self,
        port: &Port,
        tensor: &Tensor,
        staging: &mut Option<Tensor>,
    ) -> Result<Arc<dyn Array>> {
        let (backend, reuse) = (&self.backend, self.backend.options().reuse);
        if reuse && port.is_like(tensor) {
            backend
                .counters()
                .with(|counts| counts.direct_bindings += 1);
            return tensor.view(backend.driver(), &port.layout);
        }
        let copy = match staging.take().filter(|_| reuse) {
            Some(kept) => kept,
            None => Tensor::new(
                Type::new(port.layout.element.into(), &port.layout.shape),
                Role::Plain,
                backend.counters(),
            )?,
        };
        copy.copy_from(tensor);
        staging.insert(copy).view(backend.driver(), &port.layout)
    }

    fn backing(&self, port: &Port, tensor: &Tensor) -> Result<Option<Arc<dyn Array>>> {
        let options = self.backend.options();
        if !(options.reuse && options.backings && port.is_like(tensor)) {
            return Ok(None);
        }
        self.backend
            .counters()
            .with(|counts| counts.backings_proposed += 1);
        tensor.view(self.backend.driver(), &port.layout).map(Some)
    }
}

impl milane_graph::Program for Program {
    fn run(
        &self,
        inputs: &[&Buffer],
        outputs: &mut [&mut Buffer],
        _state: &mut [&mut Buffer],
    ) -> Result<()> {
        let sources = self
            .inputs
            .iter()
            .map(|port| Tensor::of(inputs[port.position]))
            .collect::<Result<Vec<_>>>()?;
        let targets = self
            .outputs
            .iter()
            .map(|port| Tensor::of(outputs[port.position]))
            .collect::<Result<Vec<_>>>()?;
        check_apart(&sources, &targets)?;
        let Session { model, staging } = &mut *self.session.lock();
        let arrays = self
            .inputs
            .iter()
            .zip(&sources)
            .zip(staging)
            .map(|((port, tensor), staging)| self.input(port, tensor, staging));
        let arrays = arrays.collect::<Result<Vec<_>>>()?;
        let backings = self
            .outputs
            .iter()
            .zip(&targets)
            .map(|(port, tensor)| self.backing(port, tensor));
        let backings = backings.collect::<Result<Vec<_>>>()?;

        let features: Vec<_> = self
            .inputs
            .iter()
            .zip(&arrays)
            .map(|(port, array)| (&*port.name, &**array))
            .collect();
        let wanted: Vec<_> = self
            .outputs
            .iter()
            .zip(&backings)
            .map(|(port, array)| (&*port.name, array.as_deref()))
            .collect();
        let counters = self.backend.counters();
        counters.with(|counts| counts.predictions += 1);
        Ok(
            model.predict(&features, &wanted, &mut |index, returned| match returned {
                Returned::Backing => {
                    counters.with(|counts| counts.backings_accepted += 1);
                    Ok(())
                }
                Returned::Other { layout, bytes } => targets[index].receive(layout, bytes),
            })?,
        )
    }
}

/// Two tensors can be made over one surface, which the context's own check does not see.
fn check_apart(sources: &[&Tensor], targets: &[&Tensor]) -> Result<()> {
    let id = |tensor: &&Tensor| tensor.memory.id();
    let mut bound: HashSet<_> = sources.iter().map(id).collect();
    if !targets.iter().all(|target| bound.insert(id(target))) {
        return Err(Error::Type(
            "an output shares its memory with another port".into(),
        ));
    }
    Ok(())
}

impl Port {
    fn is_like(&self, tensor: &Tensor) -> bool {
        tensor.ty.dtype == DataType::from(self.layout.element)
    }
}

fn ports(features: &[Option<Feature>]) -> Result<Vec<Port>> {
    let port = |position, Feature { name, ty }: &Feature| {
        let element = match ty.dtype {
            DType::F16 => Element::F16,
            DType::F32 => Element::F32,
            DType::I32 => Element::I32,
            _ => {
                return Err(Error::NotSupported(format!(
                    "Core ML has no port of type {ty}"
                )));
            }
        };
        Ok(Port {
            position,
            name: name.clone(),
            layout: Layout::dense(element, &ty.shape),
        })
    };
    features
        .iter()
        .enumerate()
        .filter_map(|(position, feature)| Some(port(position, feature.as_ref()?)))
        .collect()
}
