//! One frame of the dashboard.

use std::ops::Range;

use milane_llm::units::{Bytes, Count, Seconds, Si};
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::prelude::*;
use ratatui::widgets::{Block, BorderType, LineGauge, Paragraph, Row, Table, Wrap};

use super::Dashboard;
use super::curves::{self, Curve, Reading, short};
use super::history::printable;
use super::status::{Moment, State, Status, is_simulated};

const COLORS: [Color; 6] = [
    Color::Cyan,
    Color::Magenta,
    Color::Green,
    Color::Yellow,
    Color::Blue,
    Color::Red,
];
const FIGURES_WIDTH: u16 = 36;
const MAX_TABLE_ROWS: usize = 6;

pub(super) struct View<'a> {
    dashboard: &'a Dashboard,
    runs: Vec<Moment<'a>>,
    /// The steps on the charts.
    shown: Range<usize>,
    keys: &'a str,
}

fn panel<'a>(title: impl Into<Line<'a>>) -> Block<'a> {
    let title: Line = title.into();
    let block = Block::bordered()
        .border_type(BorderType::Rounded)
        .border_style(Style::new().dark_gray());
    block.title(title.fg(Color::Reset))
}

fn color(run: usize) -> Color {
    COLORS[run % COLORS.len()]
}

fn or_dash(text: Option<String>) -> String {
    text.unwrap_or_else(|| "-".into())
}

fn state(status: &Status) -> Span<'static> {
    status.state.to_string().bold().fg(match status.state {
        State::Training | State::Finished => Color::Green,
        State::Waiting | State::Silent | State::Stopped => Color::Yellow,
        State::Failed => Color::Red,
    })
}

fn progress(status: &Status) -> String {
    let left = status
        .seconds_left
        .filter(|&it| it > 0.0)
        .map(|it| format!(", {} left", Seconds(it)));
    let total = status.steps.map(|it| format!("/{it}"));
    format!(
        "step {}{}{}",
        status.step,
        total.unwrap_or_default(),
        left.unwrap_or_default()
    )
}

impl<'a> View<'a> {
    pub fn new(dashboard: &'a Dashboard, keys: &'a str) -> Self {
        let runs = dashboard
            .runs
            .iter()
            .map(|it| Moment::new(it, dashboard.cursor))
            .collect();
        Self {
            dashboard,
            runs,
            shown: dashboard.shown(),
            keys,
        }
    }

    fn selected(&self) -> &Moment<'a> {
        &self.runs[self.dashboard.selected]
    }

    fn heading(&self, area: Rect, buffer: &mut Buffer) {
        let Moment {
            history, status, ..
        } = self.selected();
        let [title, bar] = Layout::vertical([Length(1); 2]).areas(area);
        let about = history.start.as_ref().map(|it| {
            let lora = it
                .lora
                .map(|rank| format!(", LoRA {rank}"))
                .unwrap_or_default();
            let model = it.model.rsplit('/').next().unwrap_or_default();
            printable(&format!(
                "  {}, {}  {model}, {}{lora}",
                it.device,
                it.precision,
                Count(it.parameters)
            ))
        });
        Line::from(vec![
            state(status),
            "  ".into(),
            status.run.clone().bold(),
            about.unwrap_or_default().dim(),
        ])
        .render(title, buffer);
        let done = status
            .steps
            .map_or(0.0, |it| status.step as f64 / it.max(1) as f64);
        let gauge = LineGauge::default()
            .ratio(done.min(1.0))
            .label(progress(status))
            .filled_symbol("━");
        gauge
            .filled_style(color(0))
            .unfilled_style(Color::DarkGray)
            .render(bar, buffer);
    }

    fn comparison(&self, area: Rect, buffer: &mut Buffer) {
        let first = (self.dashboard.selected + 1).saturating_sub(MAX_TABLE_ROWS);
        let rows =
            self.runs
                .iter()
                .enumerate()
                .skip(first)
                .map(|(index, Moment { status, .. })| {
                    let mark = if index == self.dashboard.selected {
                        '▶'
                    } else {
                        ' '
                    };
                    Row::new([
                        format!("{mark} {}", status.run).fg(color(index)),
                        state(status),
                        progress(status)["step ".len()..].to_owned().into(),
                        or_dash(status.loss.map(|it| format!("{it:.4}"))).into(),
                        or_dash(status.best.map(|it| format!("{:.4}", it.loss))).into(),
                        or_dash(status.tokens_per_s.map(short)).into(),
                    ])
                });
        let header = Row::new(["  run", "state", "step", "loss", "best val", "tokens/s"]).dim();
        let widths = [Fill(1), Length(8), Fill(1), Length(7), Length(8), Length(8)];
        Widget::render(Table::new(rows, widths).header(header), area, buffer);
    }

    fn step_curves(&self, value: Reading, area: Rect) -> Vec<Curve> {
        let curve = |(index, run): (usize, &Moment)| {
            Curve::of_steps(run.steps, value, area.width, &self.shown, color(index))
        };
        self.runs.iter().enumerate().map(curve).collect()
    }

    fn losses(&self, area: Rect, buffer: &mut Buffer) {
        let mut lines = self.step_curves(|it| it.loss, area);
        let dot_color = |index| {
            if self.runs.len() == 1 {
                Color::Yellow
            } else {
                color(index)
            }
        };
        for (index, run) in self.runs.iter().enumerate() {
            lines.push(Curve::new(
                run.validations
                    .iter()
                    .filter(|it| it.step >= self.shown.start)
                    .map(|it| (it.step as f64, it.loss)),
                dot_color(index),
                false,
            ));
        }
        let at = self.dashboard.selected;
        let title = vec![
            " loss: ".into(),
            "─ training ".fg(color(at)),
            "• validation ".fg(dot_color(at)),
        ];
        curves::draw(&lines, &self.shown, false, panel(title), area, buffer);
    }

    fn small_charts(&self, area: Rect, buffer: &mut Buffer) {
        let charts: [(&str, Reading); 3] = [
            ("learning rate", |it| it.lr),
            ("gradient norm", |it| it.grad_norm),
            ("tokens/s", |it| it.tokens as f64 / it.step_ms * 1e3),
        ];
        for ((name, value), area) in charts
            .into_iter()
            .zip(Layout::horizontal([Fill(1); 3]).areas::<3>(area))
        {
            let now = self
                .selected()
                .steps
                .last()
                .map(|it| short(value(it)) + " ");
            let title = vec![format!(" {name} ").into(), now.unwrap_or_default().bold()];
            curves::draw(
                &self.step_curves(value, area),
                &self.shown,
                true,
                panel(title),
                area,
                buffer,
            );
        }
    }

    fn figures(&self, area: Rect, buffer: &mut Buffer) {
        let Moment {
            history,
            steps,
            status,
            ..
        } = self.selected();
        let (last, usage) = (steps.last(), status.usage);
        let simulated = is_simulated(history).then(|| "simulated".to_owned());
        let share = status.share_of_peak.map(|it| format!("{:.0}%", it * 100.0));
        let share = share
            .or(simulated.clone())
            .or(status.flops_per_s.map(|_| "run `milane bench`".into()));
        let scale = last
            .and_then(|it| it.scale)
            .map(|it| format!(", scale 2^{:.0}", it.log2()));
        let best = status
            .best
            .filter(|&it| Some(it) != status.validation)
            .map(|it| format!(", best {:.4}", it.loss));
        let mut figures = vec![
            ("loss", status.loss.map(|it| format!("{it:.4}"))),
            (
                "validation",
                status
                    .validation
                    .map(|it| format!("{:.4}{}", it.loss, best.unwrap_or_default())),
            ),
            (
                "gradient",
                last.map(|it| short(it.grad_norm) + &scale.unwrap_or_default()),
            ),
            (
                "speed",
                status.tokens_per_s.map(|it| format!("{it:.0} tokens/s")),
            ),
            (
                "compute",
                status
                    .flops_per_s
                    .map(|it| Si(it, "FLOP/s").to_string())
                    .or(simulated),
            ),
            ("of peak", share),
            (
                "process",
                usage.map(|it| format!("CPU {:.0}%, {}", it.cpu_percent, Bytes(it.memory_bytes))),
            ),
        ];
        figures.extend(usage.and_then(|it| it.watts).map(|it| {
            (
                "watts",
                Some(format!(
                    "ANE {:.1} GPU {:.1} CPU {:.1}",
                    it.ane, it.gpu, it.cpu
                )),
            )
        }));
        figures.extend(
            last.and_then(|it| it.counts)
                .map(|it| ("dispatches", Some(format!("{} a step", it.dispatches)))),
        );
        if let Some(start) = &history.start {
            figures.extend([
                (
                    "step",
                    Some(format!("{} × {} × {}", start.batch, start.seq, start.accum)),
                ),
                (
                    "trained",
                    Some(format!("{} parameters", Count(start.trainable))),
                ),
            ]);
        }
        let line = |(name, value): (&str, Option<String>)| {
            Line::from(vec![format!("{name:<11}").dim(), or_dash(value).into()])
        };
        Paragraph::new(Text::from_iter(figures.into_iter().map(line)))
            .block(panel(""))
            .render(area, buffer);
    }

    /// A step's time as a bar, in which each part has its own texture, and the legend.
    fn step_time(&self, area: Rect, buffer: &mut Buffer) {
        let (parts, Some(ms)) = (self.selected().parts(), self.selected().status.step_ms) else {
            return;
        };
        let total: f64 = parts.iter().map(|it| it.1).sum();
        let (mut bar, mut legend) = (
            Line::default(),
            Line::from(format!("a step takes {}:", Seconds(ms / 1e3))),
        );
        let mut before = 0.0;
        for (name, part) in parts {
            let (block, color) = match name {
                "transfer" => ("▓", Color::Yellow),
                "host" => ("▒", Color::Blue),
                "optimizer" => ("░", Color::Magenta),
                _ => ("█", Color::Green),
            };
            before += part / total;
            let end = (before.clamp(0.0, 1.0) * f64::from(area.width)).round() as usize;
            bar += block.repeat(end.saturating_sub(bar.width())).fg(color);
            legend.extend([
                format!(" {block}").fg(color),
                format!("{name} {:.0}%", 100.0 * part / total).into(),
            ]);
        }
        Text::from(vec![legend, bar]).render(area, buffer);
    }

    /// The latest sample, unless there is something more pressing to say.
    fn message(&self, area: Rect, buffer: &mut Buffer) {
        let Moment {
            history, status, ..
        } = self.selected();
        let sample = history.samples.iter().rfind(|it| it.0 <= status.step);
        let (title, text) = match (&status.error, status.state, sample) {
            (Some(error), ..) => (" error ".into(), printable(error).red().into()),
            (_, State::Waiting, _) => (
                String::new(),
                "There are no events here yet. A run will show as soon as it starts.".into(),
            ),
            (_, State::Silent, None) => (
                String::new(),
                "The run has been quiet for long. If it was killed, `train --resume` goes on."
                    .into(),
            ),
            (.., Some((step, prompt, text))) => (
                format!(" sample after step {step} "),
                Line::from(vec![prompt.as_str().dim(), text.into()]),
            ),
            (.., None) => (" sample ".into(), "None yet.".dim().into()),
        };
        Paragraph::new(text)
            .wrap(Wrap { trim: true })
            .block(panel(title))
            .render(area, buffer);
    }
}

impl Widget for View<'_> {
    fn render(self, area: Rect, buffer: &mut Buffer) {
        let top = 1 + self.runs.len().min(MAX_TABLE_ROWS) as u16;
        // What does not fit a small window is left out, the least important first.
        let small = if area.height >= top + 19 {
            (area.height / 5).max(5)
        } else {
            0
        };
        let message = if area.height >= top + 14 {
            (area.height / 6).clamp(3, 7)
        } else {
            0
        };
        let heights = [
            Length(top),
            Fill(1),
            Length(small),
            Length(2),
            Length(message),
            Length(1),
        ];
        let [top, main, small, time, message, keys] = Layout::vertical(heights).areas(area);
        let figures = if area.width >= 2 * FIGURES_WIDTH {
            FIGURES_WIDTH
        } else {
            0
        };
        let [losses, figures] = Layout::horizontal([Fill(1), Length(figures)]).areas(main);
        if self.runs.len() == 1 {
            self.heading(top, buffer)
        } else {
            self.comparison(top, buffer)
        }
        self.losses(losses, buffer);
        self.figures(figures, buffer);
        self.small_charts(small, buffer);
        self.step_time(time, buffer);
        self.message(message, buffer);
        let replay = self
            .dashboard
            .cursor
            .map(|it| format!("replay at step {it}  ").yellow());
        Line::from(vec![replay.unwrap_or_default(), self.keys.dim()]).render(keys, buffer);
    }
}
