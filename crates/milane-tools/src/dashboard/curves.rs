//! Charts of values against steps.

use std::ops::Range;

use milane_llm::train::Step;
use ratatui::prelude::*;
use ratatui::symbols::Marker;
use ratatui::widgets::{Axis, Block, Chart, Dataset, GraphType};

/// The value that a chart shows of each step.
pub(super) type Reading = fn(&Step) -> f64;

pub(super) struct Curve {
    points: Vec<(f64, f64)>,
    color: Color,
    is_line: bool,
}

impl Curve {
    /// A line through the means of neighbouring steps, about one for each of `columns`' dots.
    pub fn of_steps(
        steps: &[Step],
        value: Reading,
        columns: u16,
        shown: &Range<usize>,
        color: Color,
    ) -> Self {
        let span = (shown.len() / (2 * usize::from(columns)).max(1)).max(1);
        let mean = |group: &[Step], value: Reading| {
            group.iter().map(value).sum::<f64>() / group.len() as f64
        };
        let steps = &steps[steps.partition_point(|it| it.step < shown.start)..];
        let groups = steps.chunk_by(|a, b| a.step / span == b.step / span);
        Self::new(
            groups.map(|it| (mean(it, |it| it.step as f64), mean(it, value))),
            color,
            true,
        )
    }

    pub fn new(points: impl Iterator<Item = (f64, f64)>, color: Color, is_line: bool) -> Self {
        Self {
            points: points.filter(|it| it.1.abs() < 1e30).collect(),
            color,
            is_line,
        }
    }
}

/// Draws the curves over the `shown` steps. A chart at the side starts at zero.
pub(super) fn draw(
    curves: &[Curve],
    shown: &Range<usize>,
    is_side: bool,
    block: Block,
    area: Rect,
    buffer: &mut Buffer,
) {
    let values = || curves.iter().flat_map(|it| &it.points).map(|it| it.1);
    let (Some(low), Some(high)) = (values().reduce(f64::min), values().reduce(f64::max)) else {
        return block.render(area, buffer);
    };
    let low = if is_side { low.min(0.0) } else { low };
    let margin = if high > low {
        0.0
    } else {
        (low.abs() / 10.0).max(1e-9)
    };
    let (low, high, is_tall) = (low - margin, high + margin, area.height >= 9 && !is_side);
    let levels = if is_tall {
        vec![low, low.midpoint(high), high]
    } else {
        vec![low, high]
    };
    let y_axis = Axis::default()
        .bounds([low, high])
        .labels(levels.into_iter().map(|it| short(it).dim()));
    let mut x_axis = Axis::default().bounds([shown.start, shown.end.max(1)].map(|it| it as f64));
    if is_tall {
        x_axis = x_axis.labels(
            [shown.start, shown.start.midpoint(shown.end), shown.end]
                .map(|it| it.to_string().dim()),
        );
    }
    let datasets = curves.iter().map(|curve| {
        let (marker, kind) = if curve.is_line {
            (Marker::Braille, GraphType::Line)
        } else {
            (Marker::Dot, GraphType::Scatter)
        };
        Dataset::default()
            .data(&curve.points)
            .marker(marker)
            .graph_type(kind)
            .style(curve.color)
    });
    let faint = Style::new().dark_gray();
    let y_axis = y_axis.style(faint).labels_alignment(Alignment::Right);
    Chart::new(datasets.collect())
        .block(block)
        .x_axis(x_axis.style(faint))
        .y_axis(y_axis)
        .render(area, buffer);
}

/// A number in at most six characters, unless it is extreme.
pub(super) fn short(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        0.01..10.0 => format!("{value:.2}"),
        10.0..100.0 => format!("{value:.1}"),
        100.0..1e4 => format!("{value:.0}"),
        1e4..1e6 => format!("{:.1}k", value / 1e3),
        _ => format!("{value:.1e}"),
    }
}
