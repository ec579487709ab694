//! Every benchmark runs to its end, at the small sizes.

use milane::Device;
use milane_llm::weights::Dtype;
use milane_llm::{Config, Hardware};
use milane_tools::bench::{self, Benchmark, Options, Report};

fn run(device: Device, only: &[Benchmark]) -> Report {
    let dir = tempfile::tempdir().unwrap();
    Config::llama(64, 32, 64, 1, (2, 1), 64)
        .save(dir.path(), Dtype::F32)
        .unwrap();
    let options = Options {
        hardware: Hardware {
            device: Some(device),
            threads: Some(1),
            ..Hardware::default()
        },
        only: only.into(),
        models: vec![dir.path().join(Config::FILE).display().to_string()],
        quick: true,
    };
    let report = bench::run(&options, |_| {}).unwrap();
    assert!(
        report.rows.iter().all(|it| it.error.is_none()) && !report.has_failed(),
        "{report}"
    );
    assert!(
        !report.markdown().contains(dir.path().to_str().unwrap()),
        "a path may hold a user's name"
    );
    report
}

#[test]
fn the_cpu_is_timed() {
    let report = run(Device::Cpu, &[]);
    assert!(
        report
            .rows
            .iter()
            .all(|it| it.figures.ms > Some(0.0) && it.figures.estimated_ms.is_none())
    );
    assert!(report.peak_flops.is_some() && report.bandwidth.is_some() && report.costs.is_some());
    assert!(
        report.markdown().contains("| peak | matmul 256² |") && report.to_string().contains('█')
    );
}

#[test]
fn a_simulator_is_counted_and_never_timed() {
    for device in [Device::AneSim, Device::CoremlSim] {
        let report = run(device, &[]);
        let json = serde_json::to_value(&report).unwrap();
        assert!(json["peak_flops"].is_null() && json["bandwidth"].is_null());
        for row in json["rows"].as_array().unwrap() {
            let measured = [
                "ms",
                "flops_per_second",
                "bytes_per_second",
                "tokens_per_second",
                "watts",
            ];
            assert!(
                measured.iter().all(|it| row[it].is_null()) && row["counts"]["device_nanos"] == 0,
                "{row}"
            );
        }
        let product = &report
            .rows
            .iter()
            .find(|it| it.benchmark == Benchmark::Peak)
            .unwrap()
            .figures;
        assert_eq!(product.counts.unwrap().dispatches, 1);
        assert_eq!(product.estimated_ms.is_some(), device == Device::AneSim);
        assert!(report.markdown().contains("simulated") && !report.markdown().contains("| time |"));
    }
}
