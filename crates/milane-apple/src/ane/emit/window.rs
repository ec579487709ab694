//! Convolution and pooling of `[N, C, H, W]` images.

use milane_mil::{Pool, Window};

use super::{CONTRACTION, Half};
use crate::ane::Feature;

impl Half<'_> {
    /// Convolves with a constant `filter[O, I / groups, KH, KW]`, scaling as a product does.
    pub fn conv(self, filter: Self, window: Window) -> Self {
        let emitter = self.emitter;
        if filter.shape[2..] != [1, 1] || window != Window::default() {
            emitter.need(Feature::Convolution, "convolution over a window");
        }
        emitter.require(filter.shape[1] <= CONTRACTION, || {
            format!("it sums over more than {CONTRACTION} channels")
        });
        let room = filter
            .room(filter.shape[1..].iter().product())
            .unwrap_or(1.0);
        let (image, factor) = self.normalized(&[1, 2, 3], room, true);
        let operands = image.view(&image.shape).zip(filter.view(&filter.shape));
        self.windowed(
            operands.and_then(|(x, weight)| emitter.attempt(|b| b.conv(x, weight, None, window))),
        ) * factor
    }

    /// The maximum or the mean of each window, without its padding.
    pub fn pool(self, kind: Pool, kernel: [usize; 2], window: Window) -> Self {
        self.emitter.need(Feature::Pool, "pooling");
        self.windowed(
            self.view(&self.shape)
                .and_then(|x| self.emitter.attempt(|b| b.pool(kind, x, kernel, window))),
        )
    }

    /// A result whose shape the MIL builder has inferred.
    fn windowed(self, var: Option<milane_mil::Var>) -> Self {
        let shape = var.map_or(self.shape.with(1, 1).with(2, 1).with(3, 1), |var| {
            self.emitter.builder.borrow().shape(var).into()
        });
        self.derive(var, shape)
    }
}
