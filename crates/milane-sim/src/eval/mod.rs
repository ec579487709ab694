//! The evaluator behind both drivers: a function is planned once, as kernels over buffers.

mod along;
mod elementwise;
mod memory;
mod movement;
mod planner;
mod product;
mod quantized;

use std::cell::Cell;

use bytes::Bytes;
use milane_kernels::{Aligned, ChainBuilder, Element, Losses, Pool, Unary, View};
use milane_mil::{Argument, DType, Function, Literal, Type};

pub(crate) use memory::{Memory, allocate};

use crate::{Result, require};

/// How a device departs from MIL's definitions. On every device, integers are computed in f32,
/// and `round` sends ties away from zero.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Behaviour {
    /// What matrix products and convolutions lose.
    pub losses: Losses,
    /// Each row of an input starts at a multiple of this many bytes.
    pub row_align: usize,
    /// A NaN input reads as infinity, and an op that would make a NaN makes zero.
    pub lacks_nan: bool,
    /// Element-wise ops flush subnormal operands and results.
    pub flushes_subnormals: bool,
    /// `sigmoid` interpolates a coarse table.
    pub coarse_sigmoid: bool,
    /// Fused attention ignores its mask.
    pub ignores_mask: bool,
    /// A slice that starts inside a row overflows above 4094.
    pub offset_slices_overflow: bool,
    /// A slice that starts at an odd column is 2% off.
    pub odd_slices_drift: bool,
}

impl Behaviour {
    /// IEEE arithmetic on dense inputs.
    pub const PLAIN: Self = Self {
        losses: Losses::NONE,
        row_align: 1,
        lacks_nan: false,
        flushes_subnormals: false,
        coarse_sigmoid: false,
        ignores_mask: false,
        offset_slices_overflow: false,
        odd_slices_drift: false,
    };
}

/// How the evaluator stores `dtype`. Four-bit constants are widened as they are planned.
pub(crate) fn element(dtype: DType) -> Element {
    match dtype {
        DType::F16 => Element::F16,
        DType::F32 => Element::F32,
        DType::I32 => Element::I32,
        DType::I8 | DType::I4 => Element::I8,
        DType::U8 | DType::U4 | DType::Bool => Element::U8,
    }
}

/// Where the elements of `ty` lie when each row starts at a multiple of `row_align` bytes, and the
/// bytes that it then takes.
pub(crate) fn padded_layout(ty: &Type, row_align: usize) -> (View, usize) {
    let (mut shape, width) = (ty.shape.clone(), element(ty.dtype).bytes(1));
    if let Some(row) = shape.last_mut() {
        *row = (*row * width).next_multiple_of(row_align) / width;
    }
    (View::dense(&shape), shape.iter().product::<usize>() * width)
}

/// Makes the `count` numbers in `bytes` wrong, but plausible.
pub(crate) fn corrupt(dtype: DType, count: usize, bytes: &mut [u8]) {
    let mut chain = ChainBuilder::new(&[count]);
    let right = chain.previous(0, element(dtype));
    let right = chain.cast(right, Element::F32);
    let wrong = chain.unary(
        Unary::Linear {
            alpha: -1.5,
            beta: 1.0,
        },
        right,
    );
    let wrong = chain.cast(wrong, element(dtype));
    chain
        .finish(&[wrong])
        .run(Pool::serial(), &[], &mut [bytes]);
}

/// The size of all the constants of `function`.
pub(crate) fn constant_bytes(function: &Function) -> u64 {
    let ops = function
        .values()
        .iter()
        .filter_map(|value| value.op().filter(|op| op.is_constant()));
    let sizes = ops
        .flat_map(|op| op.arguments())
        .map(|(_, argument)| match argument {
            Argument::Literal(Literal::Tensor(tensor)) => tensor.bytes().len() as u64,
            _ => 0,
        });
    sizes.sum()
}

/// What a kernel may use and report.
struct Context<'a> {
    pool: &'a Pool,
    overflowed: Cell<bool>,
    index_escaped: Cell<bool>,
}

impl<'a> Context<'a> {
    fn new(pool: &'a Pool) -> Self {
        Self {
            pool,
            overflowed: false.into(),
            index_escaped: false.into(),
        }
    }

    fn check(&self) -> Result<()> {
        require!(
            !self.index_escaped.get(),
            "an index is negative or out of bounds, which is undefined"
        );
        Ok(())
    }
}

type Kernel = Box<dyn Fn(&Context, &[&[u8]], &mut [u8]) + Send + Sync>;

enum Buffer {
    Constant(Bytes),
    Input(usize),
    Computed { len: usize },
}

struct Step {
    kernel: Kernel,
    inputs: Vec<usize>,
    output: usize,
    /// Buffers that nothing reads afterwards.
    frees: Vec<usize>,
}

/// A function, ready to run.
pub(crate) struct Plan {
    buffers: Vec<Buffer>,
    steps: Vec<Step>,
    /// Each result's buffer and size.
    results: Vec<(usize, usize)>,
    /// Operations in the products of one run.
    pub flops: u64,
}

impl Plan {
    /// Runs on the function's inputs followed by its states. Calls `receive` with the position and
    /// the dense data of each output, then of each state. Returns whether a product overflowed.
    pub fn run(
        &self,
        pool: &Pool,
        memory: &mut Memory,
        inputs: &[&[u8]],
        receive: &mut dyn FnMut(usize, &[u8]),
    ) -> Result<bool> {
        let context = Context::new(pool);
        let mut computed: Vec<Option<Aligned>> = vec![None; self.buffers.len()];
        for step in &self.steps {
            let Buffer::Computed { len } = self.buffers[step.output] else {
                unreachable!("a step writes a computed buffer")
            };
            let mut output = memory.take(len)?;
            let operands: Vec<_> = step
                .inputs
                .iter()
                .map(|&id| self.read(id, inputs, &computed))
                .collect();
            (step.kernel)(&context, &operands, &mut output[..len]);
            computed[step.output] = Some(output);
            memory.give_back(step.frees.iter().filter_map(|&id| computed[id].take()));
        }
        context.check()?;
        for (position, &(id, len)) in self.results.iter().enumerate() {
            receive(position, &self.read(id, inputs, &computed)[..len]);
        }
        memory.give_back(computed.into_iter().flatten());
        Ok(context.overflowed.get())
    }

    fn read<'a>(
        &'a self,
        id: usize,
        inputs: &[&'a [u8]],
        computed: &'a [Option<Aligned>],
    ) -> &'a [u8] {
        match self.buffers[id] {
            Buffer::Constant(ref bytes) => bytes,
            Buffer::Input(position) => inputs[position],
            Buffer::Computed { len } => &computed[id]
                .as_ref()
                .expect("a buffer outlives its readers")[..len],
        }
    }
}
