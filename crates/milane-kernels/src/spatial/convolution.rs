//! Convolution: picks a method by shape, and prepares the filter for it.

use bytemuck::cast_slice;

use super::{Window, depthwise::Depthwise, direct::Direct, filter::Strips, winograd::Winograd};
use crate::{
    Element, Floats, FloatsMut, Matrix, MatrixMut, Pool, StridedCopy, View,
    matmul::{Epilogue, Precision, Product},
    simd::MAX_LANES,
};

/// The sizes of a convolution from `[images, height, width, groups · inputs]` to
/// `[images, height, width, groups · outputs]`. None but the input's height and width may be 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConvShape {
    /// How many images.
    pub images: usize,
    /// How many independent groups of channels.
    pub groups: usize,
    /// Input channels in a group.
    pub inputs: usize,
    /// Output channels in a group.
    pub outputs: usize,
    /// Down, then across.
    pub windows: [Window; 2],
}

impl ConvShape {
    /// The number of output pixels in all images.
    pub fn pixels(&self) -> usize {
        self.images * self.windows[0].output * self.windows[1].output
    }

    /// The number of terms in each sum.
    pub fn depth(&self) -> usize {
        self.windows[0].size * self.windows[1].size * self.inputs
    }

    /// Whether each pixel of the result comes from the same pixel of the input, in one group.
    pub fn is_pointwise(&self) -> bool {
        let is_point = |window: &Window| {
            (window.size, window.stride, window.pad, window.output) == (1, 1, 0, window.input)
        };
        self.groups == 1 && self.outputs > 1 && self.windows.iter().all(is_point)
    }

    /// Whether each channel of the result comes from the same channel of the input.
    pub fn is_depthwise(&self) -> bool {
        self.inputs == 1 && self.outputs == 1
    }

    /// How many groups fill a vector with their outputs. Multiplying by the zeros between them
    /// costs less than leaving lanes idle.
    fn groups_to_join(&self) -> usize {
        let most = MAX_LANES / self.outputs;
        (1..=most)
            .rfind(|&count| self.groups.is_multiple_of(count))
            .unwrap_or(1)
    }

    /// The filter's axes: groups, outputs, height, width, inputs.
    fn filter(&self) -> [usize; 5] {
        [
            self.groups,
            self.outputs,
            self.windows[0].size,
            self.windows[1].size,
            self.inputs,
        ]
    }
}

#[derive(Clone, Debug)]
enum Method {
    Direct(Direct, Strips),
    /// With what puts the filter's channels last.
    Depthwise(StridedCopy),
    Winograd(Winograd, Strips),
}

/// A planned convolution.
#[derive(Clone, Debug)]
pub struct Convolution {
    shape: ConvShape,
    method: Method,
}

impl Convolution {
    /// Plans for an input stored as `input`, and an f32 filter that `filter` shows as
    /// `[groups, outputs, height, width, inputs]`. If it is `prepared_once`, a method that is slow
    /// to prepare may be picked. Gives `None` if one row of output needs over 2^31 padded inputs.
    pub fn new(
        shape: ConvShape,
        input: Element,
        filter: &View,
        precision: Precision,
        prepared_once: bool,
    ) -> Option<Self> {
        let strips = |joined: usize| Strips::new(shape.filter(), filter, joined);
        let method = if shape.is_depthwise() {
            let order = [2, 3, 0, 1, 4];
            let (sizes, view) = (
                order.map(|axis| shape.filter()[axis]),
                filter.permuted(&order),
            );
            Method::Depthwise(StridedCopy::gather(size_of::<f32>(), &sizes, &view))
        } else if prepared_once && precision == Precision::F32 && Winograd::suits(&shape) {
            Method::Winograd(Winograd::new(shape), strips(1))
        } else {
            let joined = if prepared_once {
                shape.groups_to_join()
            } else {
                1
            };
            let (groups, inputs, outputs) = (
                shape.groups / joined,
                shape.inputs * joined,
                shape.outputs * joined,
            );
            Method::Direct(
                Direct::new(
                    ConvShape {
                        groups,
                        inputs,
                        outputs,
                        ..shape
                    },
                    input,
                    precision,
                )?,
                strips(joined),
            )
        };
        Some(Self { shape, method })
    }

    /// The method's name, for profiles.
    pub fn method(&self) -> &'static str {
        match self.method {
            Method::Direct(..) => "direct",
            Method::Depthwise(_) => "depthwise",
            Method::Winograd(..) => "Winograd",
        }
    }

    /// The type in which [`Self::run`] takes the input.
    pub fn input(&self) -> Element {
        match &self.method {
            Method::Direct(direct, _) => direct.input,
            _ => Element::F32,
        }
    }

    /// The size of the prepared filter.
    pub fn prepared_bytes(&self) -> usize {
        match &self.method {
            Method::Direct(direct, _) => direct.prepared_bytes(),
            Method::Depthwise(_) => size_of::<f32>() * self.shape.groups * self.shape.depth(),
            Method::Winograd(winograd, _) => winograd.prepared_bytes(),
        }
    }

    /// Writes `filter` in the form that [`Self::run`] takes. `prepared` is best aligned to 64 bytes.
    pub fn prepare(&self, pool: &Pool, filter: &[f32], prepared: &mut [u8]) {
        let prepared = &mut prepared[..self.prepared_bytes()];
        match &self.method {
            Method::Direct(direct, strips) => direct.prepare(pool, strips, filter, prepared),
            Method::Depthwise(arrange) => arrange.run(pool, cast_slice(filter), prepared),
            Method::Winograd(winograd, strips) => winograd.prepare(pool, strips, filter, prepared),
        }
    }

    /// Convolves. The epilogue sees the output as `[pixels, channels]`, and its scale must be 1.
    pub fn run(
        &self,
        pool: &Pool,
        input: Floats,
        prepared: &[u8],
        epilogue: &Epilogue,
        out: FloatsMut,
    ) {
        let shape = &self.shape;
        let out = MatrixMut::new(out, shape.pixels(), shape.groups * shape.outputs);
        let values = shape.images
            * shape.windows[0].input
            * shape.windows[1].input
            * shape.groups
            * shape.inputs;
        assert_eq!(epilogue.scale, 1.0);
        match (&self.method, input.slice(0..values)) {
            (Method::Direct(direct, _), input) => direct.run(pool, input, prepared, epilogue, out),
            (Method::Depthwise(_), Floats::F32(input)) => {
                let filter = cast_slice(prepared);
                Depthwise {
                    shape,
                    filter,
                    epilogue,
                    out,
                }
                .run(pool, input)
            }
            (Method::Winograd(winograd, _), Floats::F32(input)) => {
                winograd.run(pool, input, prepared, epilogue, out)
            }
            _ => panic!("the input must be f32"),
        }
    }

    /// Runs this pointwise convolution and the depthwise one that reads it, each with its prepared
    /// filter and its epilogue. The image between them, often a net's largest, stays in the caches.
    pub fn run_with_depthwise(
        &self,
        next: &Self,
        pool: &Pool,
        input: Floats,
        prepared: [&[u8]; 2],
        epilogues: [&Epilogue; 2],
        out: FloatsMut,
    ) {
        let (shape, Method::Direct(direct, _)) = (&next.shape, &self.method) else {
            panic!("the first convolution must be pointwise");
        };
        assert!(
            self.shape.is_pointwise() && shape.is_depthwise() && shape.groups == self.shape.outputs
        );
        let input = Matrix::new(input, self.shape.pixels(), self.shape.inputs);
        let (filter, out) = (
            cast_slice(prepared[1]),
            MatrixMut::new(out, shape.pixels(), shape.groups),
        );
        Depthwise {
            shape,
            filter,
            epilogue: epilogues[1],
            out,
        }
        .run_on_parts(pool, |pixels, channels, values| {
            let weight = direct
                .panels
                .view(prepared[0])
                .block(0..input.columns, channels.clone());
            let part = MatrixMut::new(values, pixels.len(), channels.len());
            Product::new(
                input.block(pixels.clone(), 0..input.columns),
                weight,
                direct.precision,
            )
            .with(epilogues[0].block(pixels, channels))
            .run(Pool::serial(), part);
        });
    }
}
