//! A report as one self-contained page.

use std::collections::BTreeSet;

use html_escape::encode_safe as text;

use super::{Counts, Outcome, Report, Status};

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>WebNN conformance of milane</title>
<style>
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; width: 100% }
th, td { padding: .2rem .8rem; text-align: left; vertical-align: top; border-bottom: 1px solid #8884 }
thead { position: sticky; top: 0; background: Canvas }
.passed { background: #2a42 }
.partly { background: #eb03 }
.failed { background: #e224 }
small { display: block; opacity: .75; overflow-wrap: anywhere }
</style>
<h1>WebNN conformance of milane</h1>
"#;

impl Report {
    /// A page with a row for each op and a column for each device, then each case that did not pass.
    pub fn to_html(&self) -> String {
        let columns = self.columns();
        let ops: BTreeSet<&str> = columns
            .iter()
            .flat_map(|(_, outcomes)| *outcomes)
            .map(|outcome| &outcome.op[..])
            .collect();
        let row = |op: Option<&str>| {
            let cells = columns.iter().map(|(_, outcomes)| {
                cell(Counts::of(
                    outcomes
                        .iter()
                        .filter(|outcome| op.is_none_or(|op| outcome.op == op)),
                ))
            });
            format!(
                "<tr><th>{}{}\n",
                text(op.unwrap_or("All")),
                cells.collect::<String>()
            )
        };
        let titles: String = columns
            .iter()
            .map(|(title, _)| format!("<th>{}", text(title)))
            .collect();
        let rows: String = [None]
            .into_iter()
            .chain(ops.into_iter().map(Some))
            .map(row)
            .collect();
        let details: String = columns
            .iter()
            .map(|(title, outcomes)| details(title, outcomes))
            .collect();
        format!(
            "{HEAD}<table>\n<thead><tr><th>Op{titles}</thead>\n{rows}</table>\n{details}</html>\n"
        )
    }
}

fn cell(
    Counts {
        passed,
        failed,
        skipped,
        on_device,
    }: Counts,
) -> String {
    let class = match (passed, failed) {
        (0, 0) if skipped == 0 => return "<td>".to_owned(),
        (_, 0) => "passed",
        (0, _) => "failed",
        _ => "partly",
    };
    let notes: String = [
        (failed, "failed"),
        (skipped, "skipped"),
        (on_device, "with no op on the CPU"),
    ]
    .iter()
    .filter(|(count, _)| *count > 0)
    .map(|(count, what)| format!("<small>{count} {what}</small>"))
    .collect();
    format!("<td class={class}>{passed} passed{notes}")
}

fn details(title: &str, outcomes: &[Outcome]) -> String {
    let row = |Outcome {
                   file,
                   number,
                   name,
                   status,
                   ..
               }: &Outcome| {
        let (verdict, reason) = match status {
            Status::Failed(reason) => ("failed", reason),
            Status::Skipped(reason) => ("skipped", reason),
            Status::OnDevice | Status::Passed => return None,
        };
        let (file, name, reason) = (text(file), text(name), text(reason));
        Some(format!(
            "<tr><td class={verdict}>{verdict}<td>{file} #{number}<td>{name}<small>{reason}</small>\n"
        ))
    };
    let rows: String = outcomes.iter().filter_map(row).collect();
    if rows.is_empty() {
        return rows;
    }
    format!(
        "<h2>Not passed: {}</h2>\n<table>\n{rows}</table>\n",
        text(title)
    )
}
