//! From a function to a plan.

use bytes::Bytes;
use milane_kernels::{Aligned, Element, Pool, StridedCopy, View, convert};
use milane_mil::{DType, Function, Op, Tensor, Type, Var, resolve_axis};

use super::memory::allocate;
use super::{Behaviour, Buffer, Context, Plan, Step, element, elementwise};
use crate::Result;

/// A dense tensor in one of the plan's buffers.
#[derive(Clone, Debug)]
pub(super) struct Slot {
    buffer: usize,
    pub element: Element,
    pub shape: Vec<usize>,
}

impl Slot {
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn view(&self) -> View {
        View::dense(&self.shape)
    }

    pub fn axis(&self, axis: i32) -> Result<usize> {
        resolve_axis(axis, self.shape.len())
    }

    pub fn reshaped(&self, shape: &[usize]) -> Self {
        Self {
            shape: shape.into(),
            ..*self
        }
    }
}

struct Owned(Aligned);

impl AsRef<[u8]> for Owned {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub(super) struct Planner<'a> {
    pub function: &'a Function,
    pub behaviour: Behaviour,
    pub plan: Plan,
    /// Values that are computed inside their one reader's loop, and have no slot.
    pub inlined: Vec<bool>,
    pool: &'a Pool,
    slots: Vec<Option<Slot>>,
}

impl Plan {
    /// Plans `function`. Whatever depends on no input is computed now.
    pub fn new(function: &Function, behaviour: Behaviour, pool: &Pool) -> Result<Self> {
        let mut planner = Planner {
            function,
            behaviour,
            plan: Plan {
                buffers: Vec::new(),
                steps: Vec::new(),
                results: Vec::new(),
                flops: 0,
            },
            inlined: elementwise::inlined(function),
            pool,
            slots: vec![None; function.values().len()],
        };
        for (position, port) in function
            .inputs()
            .iter()
            .chain(&function.states())
            .enumerate()
        {
            let raw = planner.buffer(
                Buffer::Input(position),
                element(port.ty.dtype),
                &port.ty.shape,
            );
            planner.slots[port.var.index()] = Some(planner.read_input(raw, port.ty)?);
        }
        for (index, value) in function.values().iter().enumerate() {
            if let Some(op) = value.op().filter(|_| !planner.inlined[index]) {
                let slot = planner
                    .op(op, &value.ty)
                    .map_err(|why| format!("'{}': {why}", value.name))?;
                planner.slots[index] = Some(slot.reshaped(&value.ty.shape));
            }
        }
        Ok(planner.finish())
    }
}

impl Planner<'_> {
    /// The result's shape is set afterwards, so only the order of its elements matters.
    fn op(&mut self, op: &Op, ty: &Type) -> Result<Slot> {
        match op {
            Op::Const { val } => self.constant(val),
            Op::ReadState { input } => Ok(self.slot(*input)),
            Op::WriteState { input, data } => {
                self.slots[input.index()] = Some(self.slot(*data));
                Ok(self.slot(*data))
            }
            _ if elementwise::is_elementwise(op) => self.elementwise(op, ty),
            Op::Reduce { .. }
            | Op::ArgReduce { .. }
            | Op::Softmax { .. }
            | Op::CumSum { .. }
            | Op::LayerNorm { .. } => self.along(op),
            Op::MatMul { .. }
            | Op::Conv { .. }
            | Op::ConvTranspose { .. }
            | Op::Pool { .. }
            | Op::Attention { .. } => self.product(op, ty),
            Op::Quantize { .. }
            | Op::Dequantize { .. }
            | Op::AffineDequantize { .. }
            | Op::BlockwiseShiftScale { .. } => self.quantized(op, ty),
            _ => self.movement(op, ty),
        }
    }

    pub fn slot(&self, var: Var) -> Slot {
        self.slots[var.index()]
            .clone()
            .expect("an operand is planned before its reader")
    }

    fn buffer(&mut self, buffer: Buffer, element: Element, shape: &[usize]) -> Slot {
        self.plan.buffers.push(buffer);
        Slot {
            buffer: self.plan.buffers.len() - 1,
            element,
            shape: shape.into(),
        }
    }

    pub fn constant(&mut self, tensor: &Tensor) -> Result<Slot> {
        let (ty, mut bytes) = (tensor.ty(), tensor.bytes().clone());
        let stored = element(ty.dtype);
        let given = match ty.dtype {
            DType::I4 => Element::I4,
            DType::U4 => Element::U4,
            _ => stored,
        };
        if given != stored || !bytes.as_ptr().addr().is_multiple_of(stored.bytes(1)) {
            let mut copy = allocate(stored.bytes(ty.elements()))?;
            convert(ty.elements(), given, &bytes, stored, &mut copy);
            bytes = Bytes::from_owner(Owned(copy));
        }
        Ok(self.buffer(Buffer::Constant(bytes), stored, &ty.shape))
    }

    /// Adds a kernel that fills a new tensor, or runs it at once if its inputs are constants.
    pub fn step(
        &mut self,
        inputs: &[&Slot],
        element: Element,
        shape: &[usize],
        kernel: impl Fn(&Context, &[&[u8]], &mut [u8]) + Send + Sync + 'static,
    ) -> Result<Slot> {
        let len = element.bytes(shape.iter().product());
        let constants = inputs
            .iter()
            .map(|slot| match &self.plan.buffers[slot.buffer] {
                Buffer::Constant(bytes) => Some(&bytes[..]),
                _ => None,
            });
        if let Some(constants) = constants.collect::<Option<Vec<_>>>() {
            let (context, mut output) = (Context::new(self.pool), allocate(len)?);
            kernel(&context, &constants, &mut output);
            context.check()?;
            return Ok(self.buffer(
                Buffer::Constant(Bytes::from_owner(Owned(output))),
                element,
                shape,
            ));
        }
        let output = self.buffer(Buffer::Computed { len }, element, shape);
        let inputs = inputs.iter().map(|slot| slot.buffer).collect();
        self.plan.steps.push(Step {
            kernel: Box::new(kernel),
            inputs,
            output: output.buffer,
            frees: Vec::new(),
        });
        Ok(output)
    }

    /// The tensor of `shape` that `view` shows of `x`.
    pub fn copy(&mut self, x: &Slot, shape: &[usize], view: &View) -> Result<Slot> {
        let dense = View::dense(shape);
        let is_dense = (0..shape.len())
            .all(|axis| shape[axis] == 1 || view.strides[axis] == dense.strides[axis]);
        if is_dense && view.offset == 0 {
            return Ok(x.reshaped(shape));
        }
        let copy = StridedCopy::gather(x.element.bytes(1), shape, view);
        self.step(&[x], x.element, shape, move |context, inputs, output| {
            copy.run(context.pool, inputs[0], output)
        })
    }

    pub fn permute(&mut self, x: &Slot, perm: &[usize]) -> Result<Slot> {
        let shape: Vec<_> = perm.iter().map(|&axis| x.shape[axis]).collect();
        self.copy(x, &shape, &x.view().permuted(perm))
    }

    /// Lists the results, and lets go of each buffer after its last reader.
    fn finish(mut self) -> Plan {
        for port in self
            .function
            .outputs()
            .iter()
            .chain(&self.function.states())
        {
            let slot = self.slot(port.var);
            self.plan
                .results
                .push((slot.buffer, slot.element.bytes(slot.count())));
        }
        let mut plan = self.plan;
        let mut is_read = vec![false; plan.buffers.len()];
        plan.results
            .iter()
            .for_each(|&(buffer, _)| is_read[buffer] = true);
        for step in plan.steps.iter_mut().rev() {
            let touched = step.inputs.iter().chain([&step.output]).copied();
            step.frees = touched
                .filter(|&buffer| !std::mem::replace(&mut is_read[buffer], true))
                .collect();
        }
        for (buffer, _) in plan
            .buffers
            .iter_mut()
            .zip(is_read)
            .filter(|(_, is_read)| !is_read)
        {
            *buffer = Buffer::Constant(Bytes::new());
        }
        plan
    }
}
