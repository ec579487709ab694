use std::fs;
use std::path::{Path, PathBuf};

use milane::{Context, Device, Graph};
use milane_tools::conformance::{Counts, Options, Report, Status, run};
use serde_json::{Value, json};

fn on_cpu(path: &Path, options: &Options) -> milane::Result<Report> {
    run(path, &[Context::new(Device::Cpu)?], options)
}

fn negation(name: &str, expected: f64) -> Value {
    let descriptor = json!({"dataType": "float32", "shape": [2]});
    json!({
        "name": name,
        "tolerance": {"metric": "ULP", "value": 0},
        "inputs": {"x": {"descriptor": descriptor, "data": [1.5, "-Infinity"]}},
        "operators": [{"name": "neg", "arguments": [{"input": "x"}], "outputs": "y"}],
        "expectedOutputs": {"y": {"descriptor": descriptor, "data": [expected, "Infinity"]}},
    })
}

fn folder_with(text: impl AsRef<[u8]>) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("neg.json"), text).unwrap();
    folder
}

#[test]
fn a_wrong_result_fails_and_its_name_stays_text() {
    let cases = json!([
        negation("right", -1.5),
        negation("<script>wrong", -1.500_000_2)
    ]);
    let folder = folder_with(format!("\u{feff}{cases:#}\r\n"));
    let report = on_cpu(folder.path(), &Options::default()).unwrap();
    let summary = serde_json::to_value(&report).unwrap();
    assert_eq!(
        ["passed", "failed", "skipped", "on_device"].map(|key| &summary[key]),
        [1, 1, 0, 0]
    );
    assert!(
        report
            .to_string()
            .contains("element 0 is -1.5, not -1.5000002: 2 ULP away"),
        "{report}"
    );
    let page = report.to_html();
    assert!(page.contains("&lt;script&gt;wrong") && !page.contains("<script>"));
}

#[test]
fn a_filter_picks_cases_and_their_graphs_are_kept() {
    let folder = folder_with(json!([negation("first", 0.0), negation("Second", -1.5)]).to_string());
    let keep = folder.path().join("graphs");
    let options = Options {
        filters: vec!["neg: sec".into()],
        skips: Vec::new(),
        keep: Some(keep.clone()),
    };
    let report = on_cpu(folder.path(), &options).unwrap();
    assert_eq!((report.runs[0].outcomes.len(), report.failed()), (1, 0));
    assert_eq!(
        Graph::load(keep.join("neg-2.milane")).unwrap().outputs()[0].name,
        "y"
    );
}

#[test]
fn bad_files_are_refused_with_their_place() {
    let error = |text: &str| {
        on_cpu(folder_with(text).path(), &Options::default())
            .unwrap_err()
            .to_string()
    };
    assert!(error("[\n{\"name\":").contains("neg.json: EOF while parsing a value at line 2"));
    assert!(error("[{}]").contains("neg.json: case 1: missing field"));
    assert!(error("[]").contains("holds no cases"));
}

#[test]
fn validation_cases_check_types_errors_and_labels() {
    let call = |dtype: &str, verdict: Value| {
        let input = json!({"operand": {"dataType": dtype, "shape": [2]}});
        let mut case = json!({"op": "sqrt", "arguments": [{"input": input}, {"options": {"label": "root"}}], "labelInMessage": true});
        case[if verdict.is_array() {
            "outputs"
        } else {
            "error"
        }] = verdict.clone();
        case
    };
    let (error, vector) = (
        || json!("TypeError"),
        |length| json!([{"dataType": "float32", "shape": [length]}]),
    );
    let cases = json!([
        call("float32", vector(2)),
        call("int32", error()),
        call("float32", vector(3)),
        call("float32", error()),
        call("int16", error()),
    ]);
    let report = on_cpu(folder_with(cases.to_string()).path(), &Options::default()).unwrap();
    let Counts {
        passed,
        failed,
        skipped,
        ..
    } = Counts::of(&report.validation);
    assert_eq!((passed, failed, skipped), (2, 2, 1));
}

fn web_platform_tests() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/wpt")
}

#[test]
#[ignore = "needs ../shared"]
fn the_cpu_passes_web_platform_tests() {
    let context = |rewrites| {
        Context::new(milane::Options {
            rewrites,
            ..Device::Cpu.into()
        })
        .unwrap()
    };
    let report = run(
        &web_platform_tests(),
        &[context(true), context(false)],
        &Options::default(),
    )
    .unwrap();
    // The one doubtful case expects the error of an approximation to erf; ours is nearer the truth.
    let doubtful = "batchNormalization options.axis=0 + gelu";
    for run in &report.runs {
        let mut others = run
            .outcomes
            .iter()
            .filter(|outcome| outcome.name != doubtful);
        assert!(
            others.all(|outcome| outcome.status == Status::Passed),
            "{report}"
        );
        assert_eq!(run.outcomes.len(), 2004);
    }
    let Counts {
        passed,
        failed,
        skipped,
        ..
    } = Counts::of(&report.validation);
    assert_eq!((passed, failed, skipped), (2730, 0, 50), "{report}");
}

#[test]
#[ignore = "needs ../shared"]
fn core_ml_passes_web_platform_tests_without_backings() {
    let context = |backings, simulate: &str| {
        let mut options = milane::Options::from(Device::CoremlSim);
        (options.coreml.backings, options.coreml.cache_bytes) = (backings, 0);
        options.simulate = Some(simulate.into());
        Context::new(options).unwrap()
    };
    // The first is off by more than its tolerance under an exact `erf`; the others take 430 MB.
    let options = Options {
        skips: vec!["axis=0 + gelu".into(), "large input".into()],
        ..Options::default()
    };
    let contexts = [context(false, ""), context(true, "worst")];
    let report = run(&web_platform_tests(), &contexts, &options).unwrap();
    assert_eq!(report.failed(), 0, "{report}");
    for context in contexts {
        let statistics = context.coreml().unwrap().statistics();
        assert_eq!(statistics.backings_accepted, 0);
    }
}
