//! Where a model's weights come from, and the form that they take on the device.

use std::collections::HashMap;

use milane::{Array, DataType, Format, Precision, Role, Type};

use super::{Model, Slot, Tensors, master_name};
use crate::error::Result;
use crate::source::Source;
use crate::weights::{Dtype, Stored, Weights};

/// Weights in f32 that are part of a graph. All the graphs of a model share them.
pub(crate) type Constants = HashMap<Slot, Array>;

/// The values of a model's tensors: those of its files, or random ones where it has none.
pub(crate) struct Values<'a> {
    pub model: &'a Model,
    base: Option<&'a Weights>,
    adapter: Option<&'a Weights>,
    /// The seed of the tensors that are about to be trained.
    seed: Option<u64>,
}

impl<'a> Values<'a> {
    /// The values of a model that is only run.
    pub fn new(model: &'a Model, source: &'a Source) -> Self {
        let adapter = source.adapter.as_ref().map(|it| &it.weights);
        Self {
            model,
            base: source.weights.as_ref(),
            adapter,
            seed: None,
        }
    }

    pub fn for_training(self, seed: u64) -> Self {
        Self {
            seed: Some(seed),
            ..self
        }
    }

    /// Takes the trained tensors from a checkpoint.
    pub fn with_trained(self, trained: &'a Weights) -> Self {
        match self.model.lora {
            Some(_) => Self {
                adapter: Some(trained),
                ..self
            },
            None => Self {
                base: Some(trained),
                ..self
            },
        }
    }

    pub fn get(&self, slot: Slot) -> Result<Stored> {
        let file = if let Slot::Base(_) = slot {
            self.base
        } else {
            self.adapter
        };
        match (file, self.seed.filter(|_| self.model.trains(slot))) {
            (Some(file), _) => file.get(slot),
            (None, Some(seed)) => Ok(self.model.initial(slot, seed)),
            // A random model that is only run stands in for a published one, whatever the seed.
            (None, None) => Ok(self.model.initial(slot, 0).convert(Dtype::Bf16)),
        }
    }

    /// Every weight that a product or a norm reads.
    pub fn constants(&self) -> Result<Constants> {
        let widened = |slot| {
            let stored = self.get(slot)?;
            let array = Array::new(&stored.shape, stored.to_f32())?;
            stored.release();
            Ok((slot, array))
        };
        self.model
            .slots()
            .into_iter()
            .filter(|&slot| self.model.is_staged(slot))
            .map(widened)
            .collect()
    }

    /// The type that the base model's matrices come in.
    pub fn dtype(&self) -> Result<Dtype> {
        self.base.map_or(Ok(Dtype::Bf16), |file| {
            Ok(file.entry(Slot::EMBEDDING)?.dtype)
        })
    }
}

/// How a model's weights are held.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Staging {
    /// The format of the base model's matrices.
    base: Format,
    /// The format of an adapter's.
    adapter: Format,
    /// The type of the embedding's plain table.
    pub(super) table: DataType,
    /// Whether that table has neither a file nor a master to lie in.
    has_loose_table: bool,
    /// Whether there is a backward pass.
    pub is_training: bool,
}

impl Staging {
    /// A frozen matrix is never held wider than it came; `quantized` makes it narrower.
    pub fn new(values: &Values, precision: Precision, quantized: Option<Format>) -> Result<Self> {
        let is_training = values.seed.is_some();
        let dtype = if is_training && values.model.lora.is_none() {
            Dtype::F32
        } else {
            values.dtype()?
        };
        let product = match precision {
            Precision::F32 => Format::F32,
            Precision::F16 => Format::F16,
            Precision::Bf16 | Precision::Int8 => Format::Bf16,
        };
        let base = match (product, dtype) {
            (Format::F32, Dtype::Bf16) => Format::Bf16,
            (Format::F32, Dtype::F16) => Format::F16,
            _ => product,
        };
        Ok(Self {
            base: quantized.unwrap_or(base),
            adapter: product,
            table: data_type(dtype),
            has_loose_table: values.base.is_none() && dtype != Dtype::F32,
            is_training,
        })
    }

    pub fn role(self, model: &Model, slot: Slot) -> Role {
        let is_matrix = model.shape(slot).len() == 2;
        let format = match slot {
            _ if !is_matrix => Format::F32,
            Slot::Base(_) => self.base,
            Slot::LoraA(..) | Slot::LoraB(..) => self.adapter,
        };
        Role::Weight {
            format,
            transposed_too: is_matrix && self.is_training,
        }
    }

    /// The memory that the weights take: staged, and if trained with master, gradient and moments.
    pub fn bytes(self, model: &Model) -> u64 {
        let bits = |slot| {
            let staged = match self.role(model, slot) {
                Role::Weight {
                    format,
                    transposed_too,
                } if model.is_staged(slot) =>
                // Apple's devices, which f16 is for, read one copy both ways.
                {
                    format_bits(format) * (1 + u64::from(transposed_too && format != Format::F16))
                }
                _ => 0,
            };
            let plain = match slot {
                _ if self.is_training && model.trains(slot) => 4 * 32,
                Slot::EMBEDDING if self.has_loose_table => 16,
                _ => 0,
            };
            staged + plain
        };
        model
            .slots()
            .into_iter()
            .map(|slot| (model.elements(slot) as u64 * bits(slot)).div_ceil(8))
            .fold(0, u64::saturating_add)
    }

    /// Puts every weight on the device, one at a time. Only a trained one gets an f32 master.
    pub fn load(self, values: &Values, tensors: &mut Tensors) -> Result<()> {
        let model = values.model;
        for slot in model.slots() {
            let (stored, name) = (values.get(slot)?, slot.name());
            let array = array(&stored)?;
            let role = model.is_staged(slot).then(|| self.role(model, slot));
            if self.is_training && model.trains(slot) {
                tensors.add_variable(&master_name(&name), &array, Role::Plain)?;
                role.map_or(Ok(()), |role| tensors.add_variable(&name, &array, role))?;
            } else {
                if slot == Slot::EMBEDDING {
                    self.add_table(&array, tensors)?;
                }
                role.map_or(Ok(()), |role| {
                    tensors.add_constant(&name, &array, DataType::F32, role)
                })?;
            }
            stored.release();
        }
        Ok(())
    }

    /// Loads only the embedding's table, for graphs that hold the other weights themselves.
    pub fn load_table(self, values: &Values, tensors: &mut Tensors) -> Result<()> {
        self.add_table(&array(&values.get(Slot::EMBEDDING)?)?, tensors)
    }

    /// A frozen table stays in its file, of which only the rows looked up are read.
    fn add_table(self, table: &Array, tensors: &mut Tensors) -> Result<()> {
        tensors.add_constant(
            &master_name(&Slot::EMBEDDING.name()),
            table,
            self.table,
            Role::Plain,
        )
    }
}

/// A file's tensor as an array, with no copy.
pub(crate) fn array(stored: &Stored) -> Result<Array> {
    Ok(Array::from_bytes(
        Type::new(data_type(stored.dtype), &stored.shape),
        stored.bytes.clone(),
    )?)
}

fn data_type(dtype: Dtype) -> DataType {
    match dtype {
        Dtype::F32 => DataType::F32,
        Dtype::F16 => DataType::F16,
        Dtype::Bf16 => DataType::Bf16,
    }
}

/// Bits for each element, with the scales' share rounded up.
fn format_bits(format: Format) -> u64 {
    match format {
        Format::F32 => 32,
        Format::Bf16 | Format::F16 => 16,
        Format::Int8 => 9,
        Format::Int4 => 5,
    }
}
