//! The dashboard's frames, and how it reads a log.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use milane::{Counters, Watts};
use milane_llm::train::{Event, Outcome, Start, Step, Usage, Validation};
use milane_tools::dashboard::{Dashboard, State, Status};
use tempfile::TempDir;

fn start(device: &str) -> Event {
    Event::Start(Box::new(Start {
        version: Event::VERSION,
        steps: 400,
        model: "stories15m".into(),
        parameters: 15_191_712,
        trainable: 15_191_712,
        device: device.into(),
        precision: "f16".into(),
        batch: 10,
        seq: 256,
        accum: 1,
        ..Start::default()
    }))
}

fn step(step: usize, floor: f64) -> Step {
    let at = step as f64;
    Step {
        step,
        loss: floor + 300.0 / (at + 50.0) + (step % 7) as f64 / 50.0,
        lr: 1e-3 * (at / 20.0).min(1.0 - at / 450.0),
        grad_norm: 0.5 + 20.0 / (at + 9.0),
        tokens: 2560,
        step_ms: 200.0 + (step / 50 % 3) as f64,
        optimizer_ms: Some(20.0),
        flops: Some(240_000_000_000),
        usage: Some(Usage {
            cpu_percent: 195.0,
            memory_bytes: 800 << 20,
            watts: None,
        }),
        ..Step::default()
    }
}

fn lines(events: impl IntoIterator<Item = Event>) -> String {
    events
        .into_iter()
        .map(|it| serde_json::to_string(&it).unwrap() + "\n")
        .collect()
}

fn log(device: &str, steps: impl Iterator<Item = Step>) -> String {
    let events = steps.flat_map(|step| {
        let validation = Validation {
            step: step.step,
            loss: step.loss + 0.4,
        };
        [
            Some(Event::Step(step)),
            validation
                .step
                .is_multiple_of(40)
                .then_some(Event::Validation(validation)),
        ]
    });
    lines([start(device)].into_iter().chain(events.flatten()))
}

fn plain(steps: usize, floor: f64) -> String {
    log("cpu (test)", (1..=steps).map(|it| step(it, floor)))
}

struct Runs(TempDir, Dashboard);

impl Runs {
    fn new(logs: &[&str]) -> Self {
        let dir = TempDir::new().unwrap();
        let folders = ["a", "b"].map(|it| dir.path().join(it));
        for (folder, log) in folders.iter().zip(logs) {
            fs::create_dir(folder).unwrap();
            if !log.is_empty() {
                fs::write(folder.join(Event::FILE), log).unwrap();
            }
        }
        Self(dir, Dashboard::open(&folders[..logs.len()]).unwrap())
    }

    fn write(&mut self, text: &[u8], append: bool) -> Status {
        let path = self.0.path().join("a").join(Event::FILE);
        let mut file = File::options()
            .create(true)
            .write(true)
            .append(append)
            .truncate(!append)
            .open(path)
            .unwrap();
        file.write_all(text).unwrap();
        self.1.refresh();
        self.1.statuses().remove(0)
    }
}

/// `MILANE_BLESS=1` rewrites the snapshots.
#[track_caller]
fn assert_frame(name: &str, frame: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/tools/frames/{name}.txt"));
    if std::env::var_os("MILANE_BLESS").is_some() {
        fs::write(&path, format!("{frame}\n")).unwrap();
    }
    assert!(
        fs::read_to_string(path).unwrap().trim_end() == frame,
        "{name} is now\n{frame}"
    );
}

#[test]
fn frames_look_as_they_did() {
    let sample = Event::Sample {
        step: 240,
        prompt: "Once upon".into(),
        text: " a time,\nthere was \x1b[2J 私.".into(),
    };
    let live = plain(250, 2.0) + &lines([sample]);
    assert_frame("small", &Runs::new(&[&live]).1.frame(80, 24));
    assert_frame("empty", &Runs::new(&[""]).1.frame(80, 24));

    let finished = plain(400, 1.0)
        + &lines([Event::End {
            step: 400,
            outcome: Outcome::Finished,
            error: None,
        }]);
    let mut both = Runs::new(&[&live, &finished]);
    assert_frame("compared", &both.1.frame(100, 30));
    both.1.seek(Some(100));
    assert_frame("replayed", &both.1.frame(80, 24));

    let on_device = |number| Step {
        scale: Some(4096.0),
        counts: Some(Counters {
            dispatches: 26,
            device_nanos: 120_000_000,
            transfer_nanos: 15_000_000,
            ..Counters::default()
        }),
        usage: Some(Usage {
            cpu_percent: 80.0,
            memory_bytes: 900 << 20,
            watts: Some(Watts {
                ane: 3.0,
                gpu: 0.1,
                cpu: 2.0,
            }),
        }),
        ..step(number, 2.0)
    };
    assert_frame(
        "device",
        &Runs::new(&[&log("ane (test)", (1..=250).map(on_device))])
            .1
            .frame(120, 40),
    );
    let simulated = Runs::new(&[&log("ane-sim (simulated M4)", (1..=9).map(on_device))]).1;
    assert!(
        simulated.statuses()[0].flops_per_s.is_none()
            && simulated.frame(80, 24).contains("simulator 60%")
    );
}

#[test]
fn any_window_will_do() {
    let runs = Runs::new(&[&plain(30, 2.0), &plain(1, 2.0)]);
    for width in [0, 1, 2, 9, 40, 72, 300] {
        for height in [0, 1, 3, 8, 17, 22, 60] {
            assert!(runs.1.frame(width, height).lines().count() <= usize::from(height));
        }
    }
}

#[test]
fn a_growing_log_is_followed_past_what_cannot_be_read() {
    let mut runs = Runs::new(&[""]);
    assert_eq!(runs.1.statuses()[0].state, State::Waiting);
    let line = br#"{"event": "step", "step": 4, "loss": 5.31, "lr": 0.0003, "grad_norm": 0.82, "tokens": 2560, "step_ms": 2140.5}"#;
    assert_eq!(runs.write(plain(3, 2.0).as_bytes(), true).step, 3);
    assert_eq!(
        runs.write(
            &[b"{\"event\": \"new\"}\n\xff\n\n", &line[..40]].concat(),
            true
        )
        .step,
        3
    );
    let status = runs.write(&[&line[40..], b"\r\n"].concat(), true);
    assert_eq!(
        (status.state, status.step, status.loss),
        (State::Training, 4, Some(5.31))
    );
    let status = runs.write(b"{\"event\": \"start\", \"version\": 2}\n", true);
    assert!(status.error.unwrap().contains("version 2; upgrade"));
    assert!(
        Dashboard::open(&[runs.0.path().join("typo")])
            .unwrap_err()
            .to_string()
            .contains("typo")
    );
}

#[test]
fn after_a_resume_each_step_shows_once() {
    let resumed = || (1..=130).map(|it| step(it, if it > 60 { 1.0 } else { 2.0 }));
    let (whole, crashed) = (log("cpu (test)", resumed()), plain(100, 2.0));
    let expected = Runs::new(&[&whole]).1.frame(80, 24);
    let mut cut_back = Runs::new(&[&crashed]);
    cut_back.write(whole.as_bytes(), false);
    assert_eq!(cut_back.1.frame(80, 24), expected);
    let appended = crashed
        + log("cpu (test)", resumed().skip(60))
            .split_once('\n')
            .unwrap()
            .1;
    assert_eq!(Runs::new(&[&appended]).1.frame(80, 24), expected);
}

#[test]
fn a_long_run_is_thinned_but_its_end_is_exact() {
    let line = |at| {
        format!(
            "{{\"event\":\"step\",\"step\":{at},\"loss\":{at},\"lr\":0,\"grad_norm\":1,\"tokens\":8,\"step_ms\":{at}}}\n"
        )
    };
    let mut runs = Runs::new(&[&(1..=100_000).map(line).collect::<String>()]);
    let status = runs.1.statuses().remove(0);
    assert_eq!(
        (status.loss, status.step_ms.map(f64::floor)),
        (Some(1e5), Some(99_984.0))
    );
    runs.1.seek(Some(50_001));
    assert!((49_900.0..=50_001.0).contains(&runs.1.statuses()[0].loss.unwrap()));
}

/// `MILANE_FUZZ_SECONDS=300` goes on for that long.
#[test]
fn a_damaged_log_is_drawn_all_the_same() {
    let seconds = std::env::var("MILANE_FUZZ_SECONDS").map_or(0, |it| it.parse().unwrap());
    let (good, began, mut runs) = (
        log("cpu (test)", (38..43).map(|it| step(it, 2.0))),
        std::time::Instant::now(),
        Runs::new(&[""]),
    );
    let numbers = [
        "0",
        "-1",
        "1e308",
        "-1e308",
        "1e-320",
        "18446744073709551615",
        "null",
        "\n",
        "\"\"",
    ];
    for seed in (0..).take_while(|&seed| seed < 100 || began.elapsed().as_secs() < seconds) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let field = |it: &str| match it.rsplit_once(':').filter(|_| rng.u8(..10) == 0) {
            Some((name, value)) => format!(
                "{name}:{}{}",
                rng.choice(numbers).unwrap(),
                value.trim_start_matches(|it| it != '}')
            ),
            None => it.to_owned(),
        };
        let damaged = good.split(',').map(field).collect::<Vec<_>>().join(",");
        runs.write(
            &damaged.as_bytes()[..damaged.len() - rng.usize(..9)],
            rng.bool(),
        );
        assert!(runs.1.frame(80, 24).contains("loss"), "seed {seed}");
    }
}
