//! `Resize`: the graph's own resampling where it means the same, and else gathers along each axis.

use milane_graph::ops::{Interpolation, Resample2d};
use milane_graph::{DataType, Dim, Operand, Result};

use super::Converter::One;
use super::Family;
use super::support::{Shaping, check_table, fold, vector};
use crate::node::{Node, fixed};

pub(super) const OPS: Family = &[("Resize", One(resize))];

/// The most inputs that one result may blend along an axis: each is a gather.
const MAX_TAPS: usize = 4096;

struct Sampling {
    mode: &'static str,
    coordinates: &'static str,
    rounding: &'static str,
    cubic_a: f64,
    antialias: bool,
    excludes_outside: bool,
    outside_value: f64,
}

/// What happens to one axis.
struct Stretch {
    axis: usize,
    len: Dim,
    /// The factor that was given, which may differ from the ratio of the lengths.
    scale: Option<f64>,
    /// The part of the axis that `tf_crop_and_resize` takes.
    region: [f64; 2],
}

fn resize<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    require!(n.opset >= 11, "it is supported from opset 11 on");
    let sampling = Sampling {
        mode: n.choice("mode", &["nearest", "linear", "cubic"])?,
        coordinates: n.choice(
            "coordinate_transformation_mode",
            &[
                "half_pixel",
                "half_pixel_symmetric",
                "pytorch_half_pixel",
                "align_corners",
                "asymmetric",
                "tf_half_pixel_for_nn",
                "tf_crop_and_resize",
            ],
        )?,
        rounding: n.choice(
            "nearest_mode",
            &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
        )?,
        cubic_a: n.float("cubic_coeff_a", -0.75)?,
        antialias: n.flag("antialias", false)?,
        excludes_outside: n.flag("exclude_outside", false)?,
        outside_value: n.float("extrapolation_value", 0.0)?,
    };
    let (x, mut stretches) = (
        n.x()?,
        stretches(n, sampling.coordinates == "tf_crop_and_resize")?,
    );
    let dims = x.dims();
    stretches.retain(|it| {
        it.len != dims[it.axis]
            || it.scale.is_some_and(|scale| scale != 1.0)
            || it.region != [0.0, 1.0]
    });
    if let Some(options) = sampling.native(x, &stretches) {
        return x.resample2d(options);
    }
    let stretch_all = |x| {
        stretches
            .iter()
            .try_fold(x, |x, stretch| sampling.along(x, stretch))
    };
    match sampling.mode {
        "nearest" => stretch_all(x),
        _ if x.dtype().is_float() => x.in_f32(stretch_all),
        _ => x.in_f32(|x| stretch_all(x)?.round_even()),
    }
}

fn stretches(n: &Node<'_, '_>, crops: bool) -> Result<Vec<Stretch>> {
    let dims = n.x()?.dims();
    let axes = n
        .axes(usize::MAX, dims.len())?
        .unwrap_or_else(|| (0..dims.len()).collect());
    let policy = n.choice(
        "keep_aspect_ratio_policy",
        &["stretch", "not_larger", "not_smaller"],
    )?;
    let (sizes, scales) = (n.list(3, "sizes")?.unwrap_or_default(), n.reals(2)?);
    require!(
        sizes.len().min(scales.len()) == 0 && sizes.len().max(scales.len()) == axes.len(),
        "one of scales and sizes must be given, with {} values",
        axes.len()
    );
    require!(
        scales.iter().all(|&scale| scale > 0.0),
        "scales must be above 0"
    );
    let region = if crops { n.reals(1)? } else { Vec::new() };
    require!(
        !crops || region.len() == 2 * axes.len(),
        "roi must have {} values",
        2 * axes.len()
    );
    let mut common = None;
    for (&axis, size) in axes.iter().zip(&sizes).filter(|_| policy != "stretch") {
        let ratio = fixed(size)? as f64 / fixed(&dims[axis])? as f64;
        let pick = if policy == "not_larger" {
            f64::min
        } else {
            f64::max
        };
        common = Some(pick(common.unwrap_or(ratio), ratio));
    }
    let stretch = |(at, &axis): (usize, &usize)| {
        let region = if crops {
            [region[at], region[at + axes.len()]]
        } else {
            [0.0, 1.0]
        };
        let len = match (common, scales.get(at)) {
            (Some(scale), _) => ((fixed(&dims[axis])? as f64 * scale + 0.5) as i64).into(),
            (_, Some(&scale)) if scale.fract() == 0.0 => &dims[axis] * scale as i64,
            // In float32, as other runtimes compute it: 10 × 0.7 gives 7.
            (_, Some(&scale)) => ((fixed(&dims[axis])? as f32 * scale as f32) as i64).into(),
            _ => sizes[at].clone(),
        };
        Ok(Stretch {
            axis,
            len,
            scale: common.or(scales.get(at).copied()),
            region,
        })
    };
    axes.iter().enumerate().map(stretch).collect()
}

impl Sampling {
    /// Whole-number enlargements by nearest neighbours, and linear ones between pixel centres.
    fn native(&self, x: Operand<'_>, stretches: &[Stretch]) -> Option<Resample2d> {
        let ([first, second], dims) = (stretches, x.dims()) else {
            return None;
        };
        let is_centered = matches!(self.coordinates, "half_pixel" | "pytorch_half_pixel");
        let fits = |it: &Stretch| match self.mode {
            "nearest" => {
                let picks_own = (is_centered && self.rounding.starts_with("round"))
                    || (self.coordinates, self.rounding) == ("asymmetric", "floor");
                picks_own && &it.len / &dims[it.axis] * &dims[it.axis] == it.len
            }
            "linear" => is_centered && !self.antialias && it.len != 1,
            _ => false,
        };
        let is_exact = |it: &Stretch| it.scale.is_none_or(|scale| scale.fract() == 0.0);
        let is_image = dims.len() == 4 && matches!(x.dtype(), DataType::F32 | DataType::F16);
        (is_image && stretches.iter().all(|it| fits(it) && is_exact(it))).then(|| Resample2d {
            mode: if self.mode == "linear" {
                Interpolation::Linear
            } else {
                Interpolation::NearestNeighbor
            },
            sizes: Some([first.len.clone(), second.len.clone()]),
            axes: [first.axis, second.axis],
            ..Resample2d::default()
        })
    }

    fn along<'b>(&self, x: Operand<'b>, stretch: &Stretch) -> Result<Operand<'b>> {
        let (axis, builder) = (stretch.axis, x.builder());
        let (old, new) = (fixed(&x.dims()[axis])? as f64, fixed(&stretch.len)?);
        let scale = stretch.scale.unwrap_or(new as f64 / old);
        // Shrinking with antialiasing widens the filter.
        let squeeze = if self.antialias && new > 0 {
            scale.min(1.0)
        } else {
            1.0
        };
        let radius = ((if self.mode == "cubic" { 2.0 } else { 1.0 }) / squeeze).ceil();
        require!(
            2.0 * radius <= MAX_TAPS as f64,
            "it would blend more than {MAX_TAPS} elements"
        );
        check_table([new, 2 * radius as usize])?;
        let centers: Vec<_> = (0..new)
            .map(|at| self.source(at as f64, [old, new as f64], scale, stretch.region))
            .collect();
        let gather = |place: &dyn Fn(f64) -> f64| {
            let places = centers
                .iter()
                .map(|&center| place(center).min(old - 1.0).max(0.0) as i32);
            x.gather(vector(builder, places.collect())?, axis)
        };
        let y = if self.mode == "nearest" {
            gather(&|center| self.nearest(center))?
        } else {
            let taps = || (1 - radius as i32..=radius as i32).map(f64::from);
            let weight = |center: f64, tap: f64| match center.floor() + tap {
                place if self.excludes_outside && !(0.0..old).contains(&place) => 0.0,
                place => self.filter((place - center).abs() * squeeze),
            };
            let totals: Vec<f64> = centers
                .iter()
                .map(|&center| taps().map(|tap| weight(center, tap)).sum())
                .collect();
            let term = |tap| {
                let share = |(&center, &total): (&f64, &f64)| {
                    if total == 0.0 {
                        0.0
                    } else {
                        (weight(center, tap) / total) as f32
                    }
                };
                let weights = vector(builder, centers.iter().zip(&totals).map(share).collect())?;
                gather(&|center| center.floor() + tap)? * weights.lying_along(axis, x.rank())
            };
            fold(taps().map(term), Operand::add)?
        };
        if self.coordinates != "tf_crop_and_resize" {
            return Ok(y);
        }
        let is_inside = centers
            .iter()
            .map(|center| u8::from((0.0..=old - 1.0).contains(center)));
        vector(builder, is_inside.collect())?
            .lying_along(axis, x.rank())?
            .select(y, x.scalar(self.outside_value)?)
    }

    /// Where result `at` lies in the input.
    fn source(&self, at: f64, [old, new]: [f64; 2], scale: f64, [start, end]: [f64; 2]) -> f64 {
        match self.coordinates {
            "align_corners" | "pytorch_half_pixel" if new == 1.0 => 0.0,
            "align_corners" => at * (old - 1.0) / (new - 1.0),
            "asymmetric" => at / scale,
            "tf_half_pixel_for_nn" => (at + 0.5) / scale,
            "tf_crop_and_resize" if new == 1.0 => (start + end) * (old - 1.0) / 2.0,
            "tf_crop_and_resize" => {
                start * (old - 1.0) + at * (end - start) * (old - 1.0) / (new - 1.0)
            }
            "half_pixel_symmetric" => (old - new / scale) / 2.0 + (at + 0.5) / scale - 0.5,
            _ => (at + 0.5) / scale - 0.5,
        }
    }

    fn nearest(&self, center: f64) -> f64 {
        match self.rounding {
            "round_prefer_floor" => (center - 0.5).ceil(),
            "round_prefer_ceil" => (center + 0.5).floor(),
            "floor" => center.floor(),
            _ => center.ceil(),
        }
    }

    /// The weight of an element at `distance`: a triangle, or Keys's cubic.
    fn filter(&self, distance: f64) -> f64 {
        let (a, d) = (self.cubic_a, distance);
        match self.mode {
            "linear" => (1.0 - d).max(0.0),
            _ if d <= 1.0 => ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0,
            _ if d < 2.0 => a * (((d - 5.0) * d + 8.0) * d - 4.0),
            _ => 0.0,
        }
    }
}
