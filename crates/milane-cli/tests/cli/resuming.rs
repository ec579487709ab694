//! A run that is stopped, killed or damaged goes on to the same bytes, or says why it cannot.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::Instant;

use serde_json::json;

use crate::workshop::{TRAIN, Workshop, text};

/// Everything but the timings, and nothing left over.
#[track_caller]
fn assert_same_run(shop: &Workshop, run: &str, expected: &str) {
    for folder in ["", "/best"] {
        let [names, expected_names] = [run, expected].map(|it| {
            let entries = fs::read_dir(shop.path(&format!("{it}{folder}"))).unwrap();
            let mut names: Vec<_> = entries
                .map(|it| it.unwrap().file_name().into_string().unwrap())
                // TensorBoard's file has the time in its name.
                .map(|name| name.replace(char::is_numeric, ""))
                .collect();
            names.sort();
            names
        });
        assert_eq!(names, expected_names);
        for name in names
            .iter()
            .filter(|it| it.ends_with(".safetensors") || it.ends_with(".state"))
        {
            let [ours, theirs] =
                [run, expected].map(|it| shop.read(&format!("{it}{folder}/{name}")));
            assert!(ours == theirs, "{run}{folder}/{name} differs");
        }
    }
    for (kind, field) in [
        ("step", "step"),
        ("step", "loss"),
        ("step", "lr"),
        ("validation", "step"),
        ("validation", "loss"),
    ] {
        assert_eq!(
            shop.series(run, kind, field),
            shop.series(expected, kind, field),
            "{kind} {field}"
        );
    }
}

/// Starts a run, and returns once it has made a step.
pub fn under_way(child: &mut Child) {
    let mut lines = BufReader::new(child.stderr.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("tokens/s")));
}

#[test]
fn five_steps_and_five_more_are_ten() {
    let shop = Workshop::with_base();
    for (name, train) in [
        ("scratch", TRAIN),
        (
            "lora",
            "train --model base --data chat.jsonl --lora 4 --batch 3 --accum 2",
        ),
    ] {
        shop.json(&format!("{train} --steps 10 --out {name}"));
        assert_eq!(
            shop.json(&format!("{train} --steps 10 --out {name}2 --stop-after 5"))["outcome"],
            "stopped"
        );
        assert_eq!(
            shop.json(&format!("train --resume --out {name}2"))["outcome"],
            "finished"
        );
        assert_same_run(&shop, &format!("{name}2"), name);
        shop.json(&format!("{train} --resume --out {name}2"));
        assert_same_run(&shop, &format!("{name}2"), name);
    }
}

#[test]
fn a_longer_run_continues_from_its_rate() {
    let shop = Workshop::new();
    shop.json(&format!(
        "{TRAIN} --steps 10 --lr 0.01 --out run --stop-after 6"
    ));
    shop.json("train --resume --out run --steps 30");
    assert!(shop.series("run", "start", "setup_ms")[1] > 0.0);
    assert!(shop.series("run", "checkpoint", "save_ms")[1] > 0.0);
    let rates = shop.series("run", "step", "lr");
    assert!(
        rates.is_sorted_by(|a, b| a > b) && rates[6] > 0.99 * rates[5],
        "{rates:?}"
    );
    assert_eq!((rates.len(), rates[29]), (30, 0.001));
}

#[test]
fn refuses_changes_with_both_values() {
    let shop = Workshop::new();
    shop.json(&format!(
        "{TRAIN} --steps 4 --lr 0.01 --out run --stop-after 2"
    ));
    let resume = "train --resume --out run";
    shop.refuses(&format!("{resume} --lr 0.02"), &["--lr", "0.02", "0.01"]);
    shop.refuses(&format!("{resume} --seq 4"), &["--seq is 4", "8"]);
    shop.refuses(&format!("{resume} --steps 3"), &["--steps is 3", "4"]);
    shop.refuses(&format!("{resume} --tokenizer tokenizer"), &["--tokenizer"]);
    shop.refuses("train --resume --out tokenizer", &["no run"]);
    shop.copy("run", "moved");
    fs::copy(shop.path("data.bin"), shop.path("moved.bin")).unwrap();
    shop.write_tokens("data.bin", (0..400).map(|it| it % 9));
    shop.refuses(resume, &["has changed", "data.bin"]);
    assert_eq!(
        shop.json("train --resume --out moved --data moved.bin")["step"],
        4
    );
}

/// Kills a run at `kills` random moments of its life, saving at every step.
fn survives_kills(kills: usize) {
    let shop = Workshop::new();
    let train = format!(
        "{TRAIN} --tokenizer tokenizer --steps 12 --save-every 1 --eval-every 3 --sample-tokens 2"
    );
    let began = Instant::now();
    shop.json(&format!("{train} --out calm"));
    let (life, mut rng, mut killed) = (began.elapsed(), fastrand::Rng::with_seed(0), 0);
    while killed < kills {
        loop {
            let has_begun = shop.path("run/run.json").exists();
            let mut command = shop.command(if has_begun { "train --resume" } else { &train });
            let mut child = command
                .args(["--out", "run"])
                .stdout(Stdio::null())
                .spawn()
                .unwrap();
            sleep(life.mul_f64(rng.f64()));
            child.kill().unwrap();
            let output = child.wait_with_output().unwrap();
            match output.status.code() {
                None => killed += 1,
                Some(0) => break,
                Some(_) => panic!("{}", text(&output.stderr)),
            }
        }
        assert_same_run(&shop, "run", "calm");
        fs::remove_dir_all(shop.path("run")).unwrap();
    }
}

#[test]
#[cfg(unix)]
fn survives_a_few_kills() {
    survives_kills(8);
}

#[test]
#[cfg(unix)]
#[ignore = "takes a minute"]
fn slow_survives_200_kills() {
    survives_kills(200);
}

#[test]
#[cfg(unix)]
fn a_save_that_runs_out_of_room_leaves_the_last_checkpoint() {
    let shop = Workshop::new();
    shop.json(&format!("{TRAIN} --steps 6 --out calm"));
    shop.json(&format!("{TRAIN} --steps 6 --out run --stop-after 3"));
    let state = shop.read("run/run.state");
    // A limit on a file's size, in blocks of 512 bytes, makes a write fail as a full disk does.
    let script = format!(
        "trap '' XFSZ; ulimit -f {}; exec \"$0\" train --resume --out run",
        state.len() / 1200
    );
    let output = shop
        .program("sh")
        .args(["-c", &script, env!("CARGO_BIN_EXE_milane")])
        .output()
        .unwrap();
    let message = text(&output.stderr);
    assert!(
        output.status.code() == Some(1)
            && message.contains("run.state")
            && message.contains("--resume"),
        "{message}"
    );
    assert!(shop.read("run/run.state") == state);
    shop.json("train --resume --out run");
    assert_same_run(&shop, "run", "calm");
}

#[test]
#[cfg(unix)]
fn saves_on_a_signal_and_shares_its_folder_with_nobody() {
    let shop = Workshop::new();
    for signal in ["INT", "TERM", "HUP"] {
        let train = format!("{TRAIN} --steps 100000 --out {signal}");
        // Whatever started the tests may have left a signal ignored.
        let mut command = shop.program("perl");
        command.args([
            "-e",
            "$SIG{HUP} = 'DEFAULT'; exec @ARGV",
            env!("CARGO_BIN_EXE_milane"),
        ]);
        let mut child = command.args(train.split(' ')).spawn().unwrap();
        under_way(&mut child);
        shop.refuses(
            &format!("train --resume --out {signal}"),
            &["another process"],
        );
        shop.refuses(&format!("{train} --force"), &["another process"]);
        shop.program("kill")
            .args(["-s", signal, &child.id().to_string()])
            .status()
            .unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(
            text(&output.stdout).contains("--resume"),
            "{}",
            text(&output.stderr)
        );
        let saved = shop.series(signal, "checkpoint", "step");
        assert_eq!(saved, [shop.events(signal, "step").len() as f64]);
    }
}

#[test]
fn refuses_a_short_state_and_a_newer_version() {
    let shop = Workshop::new();
    shop.json(&format!("{TRAIN} --steps 4 --out run --stop-after 2"));
    let (resume, state) = ("train --resume --out run", shop.read("run/run.state"));
    shop.write("run/run.state", &state[..state.len() / 2]);
    shop.refuses(resume, &["run.state", "cut off"]);
    let key = br#"milane_state_version":""#;
    let mut newer = state.clone();
    newer[state.windows(key.len()).position(|it| it == key).unwrap() + key.len()] = b'9';
    shop.write("run/run.state", newer);
    shop.refuses(resume, &["run.state", "version 9", "upgrade"]);
    shop.write("run/run.state", state);
    shop.edit_json("run/run.json", |it| *it = json!({"version": 9}));
    shop.refuses(resume, &["run.json", "version 9", "upgrade"]);
    let weights = shop.read("run/model.safetensors");
    shop.write("run/model.safetensors", &weights[..weights.len() / 2]);
    shop.refuses("generate --model run", &["model.safetensors", "cut off"]);
    fs::remove_file(shop.path("run/model.safetensors")).unwrap();
    shop.refuses("generate --model run", &["no saved weights", "--resume"]);
}

#[test]
fn refuses_a_state_with_a_flipped_bit() {
    let shop = Workshop::new();
    shop.json(&format!("{TRAIN} --steps 4 --out run --stop-after 2"));
    let (state, weights) = (
        shop.read("run/run.state"),
        shop.read("run/model.safetensors"),
    );
    let key = br#"step\":"#;
    let step = state.windows(key.len()).position(|it| it == key).unwrap() + key.len();
    for at in [step, state.len() / 2, state.len() - 1] {
        let mut damaged = state.clone();
        damaged[at] ^= 1;
        shop.write("run/run.state", damaged);
        shop.refuses("train --resume --out run", &["run.state", "checksum"]);
    }
    assert!(shop.read("run/model.safetensors") == weights);
}

#[test]
#[cfg(unix)]
fn follows_no_link_out_of_its_folder() {
    let shop = Workshop::new();
    shop.json(&format!("{TRAIN} --steps 4 --out other --stop-after 2"));
    for (index, name) in ["run.state", "metrics.jsonl", "programs/a"]
        .iter()
        .enumerate()
    {
        shop.copy("other", &index.to_string());
        fs::create_dir(shop.path(&format!("{index}/programs"))).unwrap();
        let link = shop.path(&format!("{index}/{name}"));
        let _ = fs::remove_file(&link);
        std::os::unix::fs::symlink(shop.path("other/run.state"), link).unwrap();
        shop.refuses(
            &format!("train --resume --out {index}"),
            &[name, "is a link"],
        );
    }
}

#[test]
fn resumes_a_run_saved_by_release_0_1() {
    let shop = Workshop::new();
    shop.copy(
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/run-0.1"),
        "run",
    );
    shop.write_tokens("counting.bin", (0..100).map(|it| it % 7));
    shop.json("train --resume --out run --data counting.bin");
    let losses = shop.series("run", "step", "loss");
    // What that release went on to.
    for (loss, expected) in losses[2..].iter().zip([2.05265, 2.09594]) {
        assert!((loss / expected - 1.0).abs() < 1e-4, "{losses:?}");
    }
    assert_eq!(losses.len(), 4);
}
