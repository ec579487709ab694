//! The report as text for a terminal, and as Markdown.

use std::fmt::{self, Write};
use std::path::Path;

use milane_llm::units::{Bytes, Seconds, Si};

use super::report::{ACTIVATIONS, WEIGHTS, sweep};
use super::{Benchmark, Report, Row};

const BAR_WIDTH: f64 = 48.0;

impl Report {
    /// A report to paste into an issue.
    pub fn markdown(&self) -> String {
        let mut text = format!("## milane bench: {}\n\n", self.device);
        let facts = self.heading().into_iter().chain(self.conclusions());
        text.extend(facts.map(|it| format!("- {it}\n")));
        for (index, cells) in self.cells().iter().enumerate() {
            let _ = write!(text, "\n| {} |", cells.join(" | "));
            if index == 0 {
                let _ = write!(text, "\n|{}", " --- |".repeat(cells.len()));
            }
        }
        match self.plots() {
            plots if plots.is_empty() => text + "\n",
            plots => format!("{text}\n\n```{}\n```\n", &plots[1..]),
        }
    }

    fn heading(&self) -> Vec<String> {
        let machine = &self.machine;
        let memory = Bytes(machine.memory_bytes);
        let mut lines = vec![
            format!(
                "milane {} on {}, {}",
                self.milane, self.device, self.precision
            ),
            format!(
                "{}, {} cores, {memory}, {}",
                machine.processor, machine.cores, machine.system
            ),
        ];
        if self.simulated {
            lines.push("simulated, at small sizes: counts are exact, and times are estimates, not measurements".into());
        } else if self.quick {
            lines.push("at small sizes, which do not reach the peak".into());
        }
        lines
    }

    fn conclusions(&self) -> Vec<String> {
        let costs = self.costs.map(|it| {
            let source = if self.simulated {
                "the estimates assume"
            } else {
                "cost model:"
            };
            let (flops, bytes) = (
                Si(it.flops_per_second, "FLOP/s"),
                Si(it.bytes_per_second, "B/s"),
            );
            format!(
                "{source} {} a dispatch, {flops}, {bytes}",
                Seconds(it.dispatch_seconds)
            )
        });
        let lines = [
            self.peak_flops
                .map(|it| format!("peak: {}", Si(it, "FLOP/s"))),
            self.bandwidth
                .map(|it| format!("bandwidth: {}", Si(it, "B/s"))),
            self.on_chip_bytes
                .map(|it| format!("on-chip memory: fast up to {}", Bytes(it))),
            costs,
        ];
        lines.into_iter().flatten().collect()
    }

    /// A header and the rows, without the columns that no row fills.
    fn cells(&self) -> Vec<Vec<String>> {
        let header = [
            "benchmark",
            "case",
            "time",
            "rate",
            "tokens/s",
            "power",
            "dispatches",
            "compiles",
            "FLOPs",
            "bytes",
            "host bytes",
            "estimate",
            "not measured",
        ];
        let rows: Vec<_> = self
            .rows
            .iter()
            .map(|it| it.cells(self.simulated))
            .collect();
        let used: Vec<usize> = (0..header.len())
            .filter(|&at| rows.iter().any(|it| it[at].is_some()))
            .collect();
        let body = rows.iter().map(|row| {
            used.iter()
                .map(|&at| row[at].clone().unwrap_or_default())
                .collect()
        });
        [used.iter().map(|&at| header[at].into()).collect()]
            .into_iter()
            .chain(body)
            .collect()
    }

    fn plots(&self) -> String {
        let mut text = String::new();
        for (case, title, unit) in [
            (WEIGHTS, "Bandwidth by the size of a weight", "B/s"),
            (
                ACTIVATIONS,
                "Throughput by the size of activations",
                "FLOP/s",
            ),
        ] {
            let points = sweep(&self.rows, case);
            let Some(best) = points.iter().map(|it| it.1).reduce(f64::max) else {
                continue;
            };
            let _ = write!(text, "\n\n{title}");
            for (size, rate) in points {
                let bar = "█".repeat((rate / best * BAR_WIDTH).ceil() as usize);
                let _ = write!(
                    text,
                    "\n{:>10} {bar} {}",
                    Bytes(size).to_string(),
                    Si(rate, unit)
                );
            }
        }
        text
    }
}

impl Row {
    fn cells(&self, simulated: bool) -> [Option<String>; 13] {
        let it = &self.figures;
        let counts = it.counts.filter(|_| simulated);
        let count = |count: Option<u64>| count.filter(|&it| it > 0).map(|it| it.to_string());
        let amount = |amount: Option<u64>, unit| {
            amount
                .filter(|&it| it > 0)
                .map(|it| Si(it as f64, unit).to_string())
        };
        let size = it.working_set.filter(|_| {
            matches!(
                self.benchmark,
                Benchmark::Sweep | Benchmark::Peak | Benchmark::Share
            )
        });
        let flops = it
            .flops_per_second
            .filter(|_| self.benchmark != Benchmark::Latency);
        let rate = flops
            .map(|it| Si(it, "FLOP/s"))
            .or(it.bytes_per_second.map(|it| Si(it, "B/s")));
        [
            Some(self.benchmark.to_string()),
            Some(size.map_or(self.case.clone(), |it| {
                format!("{}, {}", self.case, Bytes(it))
            })),
            it.ms.map(|it| Seconds(it / 1e3).to_string()),
            rate.map(|it| it.to_string()),
            it.tokens_per_second.map(|it| format!("{it:.0}")),
            it.watts.map(|it| it.to_string()),
            count(counts.map(|it| it.dispatches)),
            count(counts.map(|it| it.compiles)),
            amount(counts.map(|it| it.device_flops), ""),
            amount(counts.map(|it| it.device_bytes), "B"),
            amount(counts.map(|it| it.host_bytes), "B"),
            it.estimated_ms.map(|it| format!("~{}", Seconds(it / 1e3))),
            self.error.clone(),
        ]
        .map(|cell| cell.map(|it| without_paths(&it, std::env::home_dir().as_deref())))
    }
}

/// One line, in which a path, which may hold a user's name, is cut to its last part.
fn without_paths(text: &str, home: Option<&Path>) -> String {
    // The name may have spaces, or be the last part.
    let home = home.filter(|it| it.parent().is_some());
    let text = home.map_or(text.into(), |it| text.replace(&*it.to_string_lossy(), "~"));
    let words = text
        .split_whitespace()
        .map(|word| match word.rsplit_once(['/', '\\']) {
            Some((folder, name)) if folder.contains(['/', '\\']) => name,
            _ => word,
        });
    words.collect::<Vec<_>>().join(" ").replace('|', "¦")
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.heading().join("\n"))?;
        let cells = self.cells();
        let width = |at: usize| {
            cells
                .iter()
                .map(|it| it[at].chars().count())
                .max()
                .unwrap_or(0)
        };
        for row in &cells {
            let padded = row
                .iter()
                .enumerate()
                .map(|(at, cell)| match cells[0][at].as_str() {
                    "benchmark" | "case" | "not measured" => format!("{cell:<0$}", width(at)),
                    _ => format!("{cell:>0$}", width(at)),
                });
            write!(f, "\n{}", padded.collect::<Vec<_>>().join("  ").trim_end())?;
        }
        f.write_str(&self.plots())?;
        match self.conclusions().join("\n") {
            text if text.is_empty() => Ok(()),
            text => write!(f, "\n\n{text}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_with_a_space_stays_out_of_the_report() {
        let home = Path::new("/Users/First Last");
        let text = "/Users/First Last/models/a, in /Users/First Last";
        assert_eq!(without_paths(text, Some(home)), "a, in ~");
    }
}
