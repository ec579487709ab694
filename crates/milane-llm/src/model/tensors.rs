//! A model's tensors by name, and dispatches that are bound to them once.

use std::collections::HashMap;
use std::sync::Arc;

use milane::{Array, Context, DataType, Element, Executable, Graph, Port, Role, Tensor, Type};

use super::{Model, Slot, master_name};
use crate::error::Result;

/// A compiled graph, which several calls may share.
pub(crate) type Program = Arc<Executable>;

/// A program with a tensor for each port.
pub(crate) struct Call {
    program: Program,
    /// Inputs, outputs and states.
    tensors: [Vec<Tensor>; 3],
}

impl Call {
    pub fn run(&self) -> Result<()> {
        let [inputs, outputs, states] = self
            .tensors
            .each_ref()
            .map(|list| list.iter().collect::<Vec<_>>());
        Ok(self.program.dispatch(&inputs, &outputs, &states)?)
    }
}

pub(crate) struct Tensors {
    context: Context,
    named: HashMap<String, Tensor>,
}

impl Tensors {
    pub fn new(context: &Context) -> Self {
        Self {
            context: context.clone(),
            named: HashMap::new(),
        }
    }

    /// Only the tensors that hold `model`'s weights, shared with these.
    pub fn weights_of(&self, model: &Model) -> Self {
        let names = model
            .slots()
            .into_iter()
            .map(Slot::name)
            .chain([master_name(&Slot::EMBEDDING.name())]);
        let named = names.filter_map(|name| self.named.get(&name).cloned().map(|it| (name, it)));
        Self {
            context: self.context.clone(),
            named: named.collect(),
        }
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    pub fn compile(&self, graph: &Graph) -> Result<Program> {
        Ok(Arc::new(self.context.build(graph)?))
    }

    /// [`Self::compile`] for a graph that no device may narrow.
    pub fn compile_exact(&self, graph: &Graph) -> Result<Program> {
        Ok(Arc::new(self.context.build_exact(graph)?))
    }

    /// Adds a tensor that never changes. It may share the array's memory.
    pub fn add_constant(
        &mut self,
        name: &str,
        data: &Array,
        dtype: DataType,
        role: Role,
    ) -> Result<()> {
        self.named.insert(
            name.to_owned(),
            self.context.constant_tensor_as(data, dtype, role)?,
        );
        Ok(())
    }

    /// Adds an f32 tensor that starts as `data`.
    pub fn add_variable(&mut self, name: &str, data: &Array, role: Role) -> Result<()> {
        let tensor = self
            .context
            .tensor_as(data.ty().with_dtype(DataType::F32), role)?;
        tensor.write_array(data)?;
        self.named.insert(name.to_owned(), tensor);
        Ok(())
    }

    /// Adds a tensor over the memory of one from another context.
    pub fn add_shared(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        self.named
            .insert(name.to_owned(), self.context.share(tensor)?);
        Ok(())
    }

    /// Binds each port to the tensor that `name_of` names. One that does not exist yet starts at
    /// zero. One of another shape is resized or replaced, which spoils the calls bound before.
    pub fn bind(&mut self, program: &Program, name_of: impl Fn(&str) -> String) -> Result<Call> {
        let graph = program.graph();
        let mut bind = |ports: &[Port]| {
            let tensors = ports
                .iter()
                .map(|port| self.fit(name_of(&port.name), graph.ty(port.value), port.role));
            tensors.collect::<Result<Vec<_>>>()
        };
        let tensors = [
            bind(graph.inputs())?,
            bind(graph.outputs())?,
            bind(graph.states())?,
        ];
        Ok(Call {
            program: program.clone(),
            tensors,
        })
    }

    /// The tensor called `name`, which is made or resized if need be.
    pub fn fit(&mut self, name: String, ty: &Type, role: Role) -> Result<Tensor> {
        let shape = ty.sizes();
        let fits = |old: &Tensor| old.shape() == shape || old.resize(&shape).is_ok();
        let tensor = match self.named.remove(&name).filter(fits) {
            Some(tensor) => tensor,
            None => self.context.tensor_as(ty.clone(), role)?,
        };
        self.named.insert(name, tensor.clone());
        Ok(tensor)
    }

    /// # Panics
    /// If no tensor of that name has been added or bound.
    pub fn get(&self, name: &str) -> &Tensor {
        &self.named[name]
    }

    pub fn write<T: Element>(&self, name: &str, values: &[T]) -> Result<()> {
        Ok(self.get(name).write(values)?)
    }

    pub fn read(&self, name: &str) -> Result<Vec<f32>> {
        Ok(self.get(name).read()?)
    }
}
