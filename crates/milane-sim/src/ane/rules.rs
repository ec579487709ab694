//! What has been published about each chip.

use milane_apple::{Chip, Surface};
use milane_kernels::Losses;
use milane_mil::{
    Binary, DType, Function, Op, Port, Reduce, Type, Unary, Value, Var, resolve_axis,
};

use crate::eval::{Behaviour, padded_layout};
use crate::{Result, Rule, Settings, require};

const MAX_RANK: usize = 5;
const MAX_AXIS: usize = 65536;
/// Through the M3, the limit on height and width.
const MAX_EARLY_PLANE_AXIS: usize = 16384;
/// 32,000 input channels are known to fail. The limit is taken to be that of the other axes.
const MAX_CONV_INPUTS: usize = 16384;
const LARGE_SURFACE: usize = 49152;

/// The engine's arithmetic.
pub(super) fn behaviour(settings: &Settings) -> Behaviour {
    let chip = settings.chip;
    let drops_products = chip < Chip::M5 || settings.has(Rule::DropProducts);
    Behaviour {
        losses: Losses {
            least_term: if drops_products { 1.0 / 16384.0 } else { 0.0 },
            sum_limit: 32768.0,
            overflow_is_zero: chip == Chip::M3 || settings.has(Rule::OverflowToZero),
            half_sums: settings.has(Rule::HalfSums),
        },
        row_align: Surface::ROW_ALIGN,
        lacks_nan: true,
        flushes_subnormals: settings.has(Rule::FlushSubnormals),
        coarse_sigmoid: true,
        ignores_mask: true,
        offset_slices_overflow: chip <= Chip::M3,
        odd_slices_drift: chip == Chip::M3,
    }
}

/// Whether the compiler can lower `function`.
pub(super) fn check_function(function: &Function, settings: &Settings) -> Result<()> {
    require!(function.states().is_empty(), "the engine keeps no state");
    require!(!function.inputs().is_empty(), "a function needs an input");
    for Port { name, ty, .. } in function.inputs().into_iter().chain(function.outputs()) {
        let takes_f32 = settings.chip >= Chip::M3 && !settings.has(Rule::HalfPorts);
        let is_known =
            matches!(ty.dtype, DType::F16 | DType::I8) || (ty.dtype == DType::F32 && takes_f32);
        require!(
            is_known && ty.rank() > 0,
            "port '{name}' cannot be {ty} on an {}",
            settings.chip
        );
    }
    let compiler = Compiler { function, settings };
    function.values().iter().try_for_each(|value| {
        compiler
            .check(value)
            .map_err(|why| format!("'{}': {why}", value.name))
    })
}

struct Compiler<'a> {
    function: &'a Function,
    settings: &'a Settings,
}

impl Compiler<'_> {
    fn ty(&self, var: Var) -> &Type {
        &self.function.value(var).ty
    }

    fn is_constant(&self, var: Var) -> bool {
        self.function.value(var).op().is_some_and(Op::is_constant)
    }

    fn check(&self, value: &Value) -> Result<()> {
        let Some(op) = value.op() else {
            return self.check_shape(&value.ty);
        };
        if !op.is_constant() {
            self.check_shape(&value.ty)?;
            self.check_types(op, &value.ty)?;
        }
        self.check_op(op)?;
        self.check_disputed(op)
    }

    fn check_shape(&self, ty: &Type) -> Result<()> {
        require!(ty.rank() <= MAX_RANK, "{ty} has more than {MAX_RANK} axes");
        let chip = self.settings.chip;
        for (from_end, &extent) in ty.shape.iter().rev().enumerate() {
            let limit = if from_end < 2 && chip <= Chip::M3 {
                MAX_EARLY_PLANE_AXIS
            } else {
                MAX_AXIS
            };
            require!(
                extent <= limit,
                "{ty} has an axis above {limit}, the limit of an {chip}"
            );
        }
        Ok(())
    }

    /// Only a `cast` at a port may touch fp32.
    fn check_types(&self, op: &Op, result: &Type) -> Result<()> {
        let operands = op.operands();
        for ty in operands.iter().map(|&var| self.ty(var)).chain([result]) {
            let is_wide = ty.dtype == DType::I32
                || (ty.dtype == DType::F32 && !matches!(op, Op::Cast { .. }));
            require!(!is_wide, "{} cannot compute with {ty}", op.name());
        }
        Ok(())
    }

    fn check_op(&self, op: &Op) -> Result<()> {
        let chip = self.settings.chip;
        match *op {
            Op::Concat {
                ref values, axis, ..
            } => {
                require!(axis >= 0, "concat needs a positive axis");
                let joins_width =
                    values.len() > 1 && axis as usize + 1 == self.ty(values[0]).rank();
                require!(
                    !(joins_width && matches!(chip, Chip::M2 | Chip::M3)),
                    "an {chip} cannot concat along the width"
                );
            }
            Op::Conv { x, weight, .. } => {
                let shape = &self.ty(x).shape;
                require!(
                    shape[1] <= MAX_CONV_INPUTS,
                    "conv cannot sum {} channels",
                    shape[1]
                );
                require!(
                    shape[0] == 1 || self.is_constant(weight),
                    "conv of a batch needs a constant weight"
                );
            }
            Op::Binary {
                kind: Binary::Mul,
                x,
                y,
            } => {
                let reduces =
                    |var| matches!(self.function.value(var).op(), Some(Op::Reduce { .. }));
                let is_zero = |var| {
                    self.function
                        .value(var)
                        .constant()
                        .is_some_and(|c| c.values().all(|v| v == 0.0))
                };
                require!(
                    !(reduces(x) && is_zero(y) || reduces(y) && is_zero(x)),
                    "a reduction times 0 faults the compiler"
                );
            }
            Op::LayerNorm { .. } => require!(
                chip >= Chip::M3,
                "layer_norm faults the compiler for an {chip}"
            ),
            _ => {}
        }
        Ok(())
    }

    fn check_disputed(&self, op: &Op) -> Result<()> {
        let breaks = |rule| match (rule, op) {
            (Rule::NoConcat, Op::Concat { .. }) => true,
            (Rule::PlainConv, Op::Conv { weight, bias, .. }) => {
                bias.is_some() || !self.is_constant(*weight)
            }
            (Rule::PowerOfTwoSoftmax, Op::Softmax { x, axis }) => {
                let ty = self.ty(*x);
                resolve_axis(*axis, ty.rank()).is_ok_and(|axis| !ty.shape[axis].is_power_of_two())
            }
            (Rule::ProvenOps, _) => !self.is_proven(op),
            (Rule::NoLayoutOps, _) => matches!(
                op,
                Op::Reshape { .. }
                    | Op::Transpose { .. }
                    | Op::Reduce { .. }
                    | Op::SliceBySize { .. }
                    | Op::SliceByIndex { .. }
                    | Op::Binary {
                        kind: Binary::Pow,
                        ..
                    }
            ),
            _ => false,
        };
        match self.settings.rules.iter().find(|&&rule| breaks(rule)) {
            Some(rule) => Err(format!("{} breaks the rule {}", op.name(), rule.name())),
            None => Ok(()),
        }
    }

    /// Whether working kernels of two or more projects hold this form.
    fn is_proven(&self, op: &Op) -> bool {
        use Binary::{Add, Div, Maximum, Minimum, Mul, Pow, Sub};
        match *op {
            Op::Binary { kind: Pow, y, .. } => self.is_constant(y) && self.ty(y).rank() == 0,
            Op::Binary { kind, .. } => matches!(kind, Add | Sub | Mul | Div | Maximum | Minimum),
            Op::Unary { kind, .. } => matches!(kind, Unary::Sigmoid | Unary::Tanh),
            Op::Reduce { kind, .. } => matches!(kind, Reduce::Sum | Reduce::Max),
            Op::Conv { weight, .. } => self.ty(weight).shape[2..] == [1, 1],
            Op::Const { .. }
            | Op::MatMul { .. }
            | Op::Softmax { .. }
            | Op::Reshape { .. }
            | Op::Transpose { .. }
            | Op::SliceBySize { .. }
            | Op::Quantize { .. }
            | Op::Dequantize { .. } => true,
            _ => false,
        }
    }
}

/// Whether the engine runs with these surfaces, each given with its port, in the order of their indices.
pub(super) fn check_request(
    inputs: &[(Port, &Surface)],
    outputs: &[(Port, &Surface)],
    settings: &Settings,
) -> Result<()> {
    let ports = || inputs.iter().chain(outputs);
    for (Port { name, ty, .. }, surface) in ports() {
        let ((_, wanted), given) = (padded_layout(ty, Surface::ROW_ALIGN), surface.size());
        require!(
            wanted <= given,
            "'{name}', {ty} with padded rows, takes {wanted} bytes; its surface has {given}"
        );
    }
    let any_pair = |ports: &[(Port, &Surface)], wrong: fn(&usize, &usize) -> bool| {
        ports
            .windows(2)
            .any(|pair| wrong(&pair[0].1.size(), &pair[1].1.size()))
    };
    let is_narrow = |ty: &Type| {
        ty.shape
            .last()
            .is_some_and(|&width| width < 64 || width % 32 != 0)
    };
    let breaks = |rule| match rule {
        Rule::OneInput => inputs.len() > 1,
        Rule::EqualInputs => any_pair(inputs, usize::ne),
        Rule::AscendingInputs => any_pair(inputs, usize::gt),
        Rule::EqualOutputs => any_pair(outputs, usize::ne),
        Rule::DescendingOutputs => any_pair(outputs, usize::lt),
        Rule::WidePorts => ports().any(|(port, _)| is_narrow(port.ty)),
        Rule::LargeSurfaces => ports().any(|(_, surface)| surface.size() < LARGE_SURFACE),
        _ => false,
    };
    match settings.rules.iter().find(|&&rule| breaks(rule)) {
        Some(rule) => Err(format!("the request breaks the rule {}", rule.name())),
        None => Ok(()),
    }
}
