//! AdamW and the gradient's norm, as graphs over one layer's weights at a time.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};

use milane::ops::AdamW;
use milane::{Builder, Graph, Role, Type, Update, gradient_name};

use super::network::Network;
use crate::error::Result;
use crate::model::{Call, Model, Slot, Staging, Tensors, in_layer, layer_port, master_name};

const ADAMW: AdamW = AdamW {
    beta1: 0.9,
    beta2: 0.95,
    epsilon: 1e-8,
};
/// The endings of the names of a weight's two moments.
pub(super) const MOMENTS: [&str; 2] = [".exp_avg", ".exp_avg_sq"];
/// The ports of a step's settings. Only matrices decay.
const FOR_MATRICES: &str = "step.matrices";
const FOR_VECTORS: &str = "step.vectors";
const SQUARES: &str = "squares";

/// The settings of one update.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stride {
    /// Updates so far, with this one.
    pub step: usize,
    pub rate: f64,
    pub weight_decay: f64,
    /// The factor on the summed gradients.
    pub factor: f64,
}

pub(super) struct Optimizer {
    /// Each with the name of its result.
    squares: Vec<(Call, String)>,
    updates: Vec<Call>,
}

impl Optimizer {
    /// Moments that the network does not hold yet start at zero.
    pub fn new(network: &mut Network) -> Result<Self> {
        let Network {
            model,
            staging,
            tensors,
            ..
        } = network;
        let mut groups = BTreeMap::<Option<usize>, Vec<Slot>>::new();
        for slot in model.trained() {
            groups.entry(slot.layer()).or_default().push(slot);
        }
        let (prototypes, mut programs) = (model.prototypes(), HashMap::new());
        let mut optimizer = Self {
            squares: Vec::new(),
            updates: Vec::new(),
        };
        for (layer, slots) in groups {
            let first = layer.unwrap_or(0);
            let [squares, update] = match programs.entry(layer.map(|it| prototypes[it])) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let squares = tensors.compile_exact(&sum_of_squares(model, &slots, first)?)?;
                    new.insert([
                        squares,
                        tensors.compile_exact(&update(model, *staging, &slots, first)?)?,
                    ])
                }
            };
            let result = layer.map_or(SQUARES.to_owned(), |layer| layer_port(layer, SQUARES));
            let tensor = |port: &str| {
                if port == SQUARES {
                    result.clone()
                } else {
                    in_layer(port, first)
                }
            };
            optimizer
                .squares
                .push((tensors.bind(squares, tensor)?, result.clone()));
            optimizer.updates.push(tensors.bind(update, tensor)?);
        }
        Ok(optimizer)
    }

    /// The norm of all the summed gradients together.
    pub fn norm(&self, tensors: &Tensors) -> Result<f64> {
        self.squares.iter().try_for_each(|(call, _)| call.run())?;
        let squares = self
            .squares
            .iter()
            .map(|(_, result)| Ok(f64::from(tensors.read(result)?[0])));
        Ok(squares.sum::<Result<f64>>()?.sqrt())
    }

    pub fn update(&self, tensors: &Tensors, stride: Stride) -> Result<()> {
        let [first, second] =
            [ADAMW.beta1, ADAMW.beta2].map(|beta| 1.0 - beta.powf(stride.step as f64));
        for (name, decay) in [(FOR_MATRICES, stride.weight_decay), (FOR_VECTORS, 0.0)] {
            tensors.write(
                name,
                &[stride.rate, decay, stride.factor, first, second].map(|it| it as f32),
            )?;
        }
        self.updates.iter().try_for_each(Call::run)
    }
}

fn sum_of_squares(model: &Model, slots: &[Slot], first: usize) -> milane::Result<Graph> {
    let builder = Builder::new();
    let mut sums = Vec::new();
    for &slot in slots {
        let gradient = builder.input(
            &gradient_name(&slot.port(first)),
            Type::f32(model.shape(slot)),
        )?;
        sums.push(
            gradient
                .reduce_sum_square(gradient.axes(), false)?
                .reshape([1])?,
        );
    }
    builder.build([(SQUARES, builder.concat(sums, 0)?.reduce_sum([0], false)?)])
}

/// Sets each master, its moments and its staged form, which a backend does in one pass.
pub(super) fn update(
    model: &Model,
    staging: Staging,
    slots: &[Slot],
    first: usize,
) -> milane::Result<Graph> {
    let builder = Builder::new();
    let for_matrices = builder.input(FOR_MATRICES, Type::f32([5]))?;
    let for_vectors = builder.input(FOR_VECTORS, Type::f32([5]))?;
    for &slot in slots {
        let (name, ty) = (slot.port(first), Type::f32(model.shape(slot)));
        let plain = |name: String| builder.state(&name, ty.clone(), Role::Plain);
        let master = plain(master_name(&name))?;
        let moments = [
            plain(name.clone() + MOMENTS[0])?,
            plain(name.clone() + MOMENTS[1])?,
        ];
        let gradient = builder.input(&gradient_name(&name), ty.clone())?;
        let step = if ty.rank() == 2 {
            for_matrices
        } else {
            for_vectors
        };
        let results = master.adamw(gradient, moments, step, ADAMW)?;
        for (state, result) in [master, moments[0], moments[1]].into_iter().zip(results) {
            state.update(Update::Set, result)?;
        }
        if model.is_staged(slot) {
            builder
                .state(&name, ty.clone(), staging.role(model, slot))?
                .update(Update::Set, results[0])?;
        }
    }
    builder.build_updates()
}
