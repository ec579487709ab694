//! Injected faults.

use milane_apple::ane::driver::Error;
use milane_sim::{Ane, Failure, Fault, Rule, Settings};

use crate::support::*;

fn faulty(switches: &str) -> Ane {
    Ane::new(Settings {
        threads: 1,
        ..switches.parse().unwrap()
    })
}

/// The result of each of four evaluations that double 1, 2, 3 and 4.
fn doubles(ane: &Ane) -> Vec<Option<f32>> {
    let (program, outputs) = (load(ane, &scaling(1, 2.0)).unwrap(), [surface(&[0.0], 1)]);
    let evaluate = |x| {
        request(&*program, &[surface(&[x], 1)], &outputs)
            .evaluate()
            .ok()
            .map(|()| read(&outputs[0], 1, 1)[0])
    };
    [1.0, 2.0, 3.0, 4.0].map(evaluate).into()
}

#[test]
fn compiles_and_loads_fail_on_their_occasion() {
    let ane = faulty("fail-compile@1, fail-load@2");
    assert!(matches!(
        load(&ane, &scaling(1, 2.0)),
        Err(Error::Compile(_))
    ));
    assert!(load(&ane, &scaling(1, 2.0)).is_ok());
    assert!(matches!(load(&ane, &scaling(1, 2.0)), Err(Error::Load(_))));
    assert_eq!(ane.statistics().compiles, 2);
}

#[test]
fn evaluations_fail_go_stale_or_go_wrong() {
    assert_eq!(
        doubles(&faulty("fail-evaluate@2..3")),
        [Some(2.0), None, None, Some(8.0)]
    );
    assert_eq!(
        doubles(&faulty("stale-result@3..")),
        [2.0, 4.0, 4.0, 4.0].map(Some)
    );
    assert_eq!(
        doubles(&faulty("wrong-result@2")),
        [2.0, -5.0, 6.0, 8.0].map(Some)
    );
}

#[test]
fn a_wrong_program_is_always_wrong() {
    let ane = faulty("wrong-program@1");
    assert_eq!(doubles(&ane), [-2.0, -5.0, -8.0, -11.0].map(Some));
    assert_eq!(doubles(&ane), [2.0, 4.0, 6.0, 8.0].map(Some));
}

#[test]
fn an_injected_fault_counts_from_now() {
    let ane = faulty("");
    doubles(&ane);
    ane.inject(Fault::once(Failure::Evaluate, 2));
    assert_eq!(doubles(&ane), [Some(2.0), None, Some(6.0), Some(8.0)]);
}

#[test]
fn switches_are_read_or_refused_by_name() {
    let settings: Settings = "worst,fail-load".parse().unwrap();
    assert!(settings.has(Rule::OneInput) && !settings.has(Rule::NoLayoutOps));
    assert_eq!(settings.faults, [Fault::always(Failure::Load)]);
    for bad in [
        "no-concats",
        "fail-load@0",
        "fail-load@5..2",
        "fail-load@x",
        "no-concat@1",
    ] {
        let message = bad.parse::<Settings>().unwrap_err().to_string();
        assert!(
            message.contains(bad) && message.contains("wide-ports"),
            "{message}"
        );
    }
}
