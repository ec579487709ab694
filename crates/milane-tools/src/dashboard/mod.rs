//! A terminal dashboard for training runs, live or finished. It reads only their events.

mod curves;
mod history;
mod status;
mod terminal;
mod view;

use std::collections::HashSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::{fs, io};

use milane_llm::train::Event;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::text::Span;
use ratatui::widgets::Widget;

use history::{History, printable};
use status::Moment;
pub use status::{State, Status};
pub use terminal::Exit;
use view::View;

/// The share of the steps that the charts show, in hundredths.
const ZOOMS: [u128; 3] = [100, 80, 20];

/// One run, or several side by side.
#[derive(Debug)]
pub struct Dashboard {
    runs: Vec<History>,
    /// The run whose figures are shown.
    selected: usize,
    /// The step that a replay has reached.
    cursor: Option<usize>,
    is_playing: bool,
    /// Which of [`ZOOMS`] is in force.
    zoom: usize,
}

impl Dashboard {
    /// Opens run folders, their logs, or folders of runs. A folder may still be empty.
    pub fn open(paths: &[PathBuf]) -> io::Result<Self> {
        if paths.is_empty() {
            return Err(io::Error::other("there is no run to watch"));
        }
        let found = |path: &PathBuf| {
            runs_at(path)
                .map_err(|it| io::Error::new(it.kind(), format!("{}: {it}", path.display())))
        };
        let paths = paths
            .iter()
            .map(found)
            .collect::<io::Result<Vec<_>>>()?
            .concat();
        let mut runs: Vec<History> = paths.iter().map(|it| History::new(it)).collect();
        if runs.iter().map(|it| &it.name).collect::<HashSet<_>>().len() < runs.len() {
            runs.iter_mut()
                .zip(paths)
                .for_each(|(run, path)| run.name = printable(&path.to_string_lossy()));
        }
        let mut dashboard = Self {
            runs,
            selected: 0,
            cursor: None,
            is_playing: false,
            zoom: 0,
        };
        dashboard.refresh();
        Ok(dashboard)
    }

    /// Reads the events that are new.
    pub fn refresh(&mut self) {
        self.runs.iter_mut().for_each(History::refresh);
    }

    /// Shows the runs as they were after a step, or with `None` as they are.
    pub fn seek(&mut self, step: Option<usize>) {
        self.cursor = step.filter(|&it| it < self.last_step());
    }

    /// Each run's figures.
    pub fn statuses(&self) -> Vec<Status> {
        self.runs
            .iter()
            .map(|it| Moment::new(it, self.cursor).status)
            .collect()
    }

    /// One frame as plain text.
    pub fn frame(&self, width: u16, height: u16) -> String {
        let mut buffer = Buffer::empty(Rect::new(0, 0, width, height));
        View::new(self, "").render(buffer.area, &mut buffer);
        let mut text = String::new();
        for row in buffer.content.chunks(usize::from(width.max(1))) {
            let (mut line, mut at) = (String::new(), 0);
            while let Some(cell) = row.get(at) {
                line += cell.symbol();
                at += Span::raw(cell.symbol()).width().max(1);
            }
            text.extend([line.trim_end(), "\n"]);
        }
        text.trim_end().to_owned()
    }

    /// All the steps, or when zoomed the last ones before the cursor.
    fn shown(&self) -> Range<usize> {
        let cursor = self.cursor.filter(|_| self.zoom > 0);
        let end = cursor.unwrap_or(self.last_step());
        end - (end as u128 * ZOOMS[self.zoom] / 100) as usize..end
    }

    fn last_step(&self) -> usize {
        self.runs.iter().map(History::last_step).max().unwrap_or(0)
    }
}

/// The runs inside `path` if it holds some and is none itself, and otherwise `path`.
fn runs_at(path: &Path) -> io::Result<Vec<PathBuf>> {
    let is_run = |folder: &Path| folder.join(Event::FILE).exists();
    let mut runs = Vec::new();
    if fs::metadata(path)?.is_dir() && !is_run(path) {
        let entries = fs::read_dir(path)?.flatten().map(|entry| entry.path());
        runs.extend(entries.filter(|it| is_run(it)));
        runs.sort();
    }
    Ok(if runs.is_empty() {
        vec![path.into()]
    } else {
        runs
    })
}
