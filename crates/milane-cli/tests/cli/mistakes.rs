//! The mistakes that people make, and the places that output goes to.

use std::process::Stdio;

use milane::{Builder, DataType, Type};
use serde_json::Value;

use crate::workshop::{TRAIN, Workshop, text};

/// It also holds `one.milane`, which has no input, and `relu.milane`, which has `x`.
fn with_graphs() -> Workshop {
    let shop = Workshop::new();
    let builder = Builder::new();
    let one = builder.scalar(DataType::F32, 1.0).unwrap();
    let graph = builder.build([("y", one)]).unwrap();
    graph.save(shop.path("one.milane")).unwrap();
    let x = builder.input("x", Type::f32([3])).unwrap();
    let graph = builder.build([("y", x.relu().unwrap())]).unwrap();
    graph.save(shop.path("relu.milane")).unwrap();
    shop
}

/// The exit status, standard output and standard error.
fn outcome(shop: &Workshop, arguments: &str) -> (Option<i32>, String, String) {
    let done = shop.command(arguments).output().unwrap();
    (done.status.code(), text(&done.stdout), text(&done.stderr))
}

#[test]
fn a_failure_is_a_json_object_too() {
    let shop = Workshop::new();
    for (arguments, status, words) in [
        ("train --data nothing.txt --json", 1, "nothing.txt"),
        ("train --dta data.bin --json", 2, "--data"),
    ] {
        let (code, out, err) = outcome(&shop, arguments);
        let result: Value = serde_json::from_str(&out).unwrap();
        assert_eq!(code, Some(status));
        assert!(result["error"].as_str().unwrap().contains(words), "{out}");
        assert!(err.starts_with("error: ") && err.contains(words), "{err}");
    }
}

#[test]
fn control_characters_do_not_reach_the_terminal() {
    let shop = Workshop::new();
    for arguments in ["train --device", "train --data"] {
        let mut command = shop.command(&format!("{arguments} a\u{1b}]0;b\u{7}\u{9b}c --json"));
        let done = command.env("CLICOLOR_FORCE", "1").output().unwrap();
        let all = text(&done.stdout) + &text(&done.stderr);
        assert!(!all.contains(['\u{1b}', '\u{7}', '\u{9b}']), "{all:?}");
    }
    let (_, out, _) = outcome(&shop, "train --data a\u{9b}b --json");
    let result: Value = serde_json::from_str(&out).unwrap();
    assert!(result["error"].as_str().unwrap().contains("a\u{9b}b"));
}

#[test]
fn a_wrong_command_line_says_what_to_type() {
    let shop = Workshop::new();
    for (arguments, words) in [
        ("train book.txt", "milane train --data book.txt"),
        ("generate runs/book", "milane generate --model runs/book"),
        ("convert m.onnx --out m --dim a=1,b=2", "a --dim of its own"),
    ] {
        let (code, _, err) = outcome(&shop, arguments);
        assert!(code == Some(2) && err.contains(words), "{err}");
    }
    let export = "export --model tiny --format gguf --out m.gguf --precision f16";
    shop.refuses(export, &["--dtype"]);
    let lists_devices = |name| {
        outcome(&shop, &format!("{name} --help"))
            .1
            .contains("--device")
    };
    assert!(lists_devices("run") && !lists_devices("export"));
}

#[test]
fn bench_refuses_what_it_could_not_measure() {
    let shop = Workshop::new();
    shop.refuses("bench --quick --only latency --model ./tny", &["tny"]);
    shop.refuses("bench --only share --device cpu", &["--device"]);
}

#[test]
fn run_says_what_it_takes() {
    let shop = with_graphs();
    shop.refuses("run relu.milane", &["--inputs", "savez", "x: float32[3]"]);
    shop.refuses("run data.bin", &["data.bin", "ends in .onnx"]);
    shop.refuses("run tokenizer", &["is a folder", "generate"]);
}

#[test]
fn a_side_file_replaces_only_its_own_kind() {
    let shop = with_graphs();
    let case = r#"[{"name": "a", "op": "sqrt", "error": "TypeError",
        "arguments": [{"input": {"operand": {"dataType": "int32", "shape": [2]}}}]}]"#;
    std::fs::create_dir_all(shop.path("cases/validation")).unwrap();
    shop.write("cases/validation/sqrt.json", case);
    let config = shop.read("config.json");
    let commands = [
        "run one.milane --outputs",
        "run one.milane --profile",
        "bench --quick --only latency --report",
        "conformance cases --report",
    ];
    for (at, command) in commands.into_iter().enumerate() {
        for taken in ["config.json", "tokenizer"] {
            shop.refuses(&format!("{command} {taken}"), &[taken, "another file"]);
        }
        for _ in 0..2 {
            shop.json(&format!("{command} new/{at}"));
        }
        assert!(!shop.read(&format!("new/{at}")).is_empty());
    }
    assert_eq!(shop.read("config.json"), config);
}

#[test]
fn a_closed_pipe_hides_no_failure() {
    let shop = Workshop::new();
    let failing = r#"[{"name": "a", "op": "sqrt", "error": "TypeError",
        "arguments": [{"input": {"operand": {"dataType": "float32", "shape": [2]}}}]}]"#;
    std::fs::create_dir_all(shop.path("cases/validation")).unwrap();
    shop.write("cases/validation/sqrt.json", failing);
    for (arguments, status) in [
        ("conformance cases --report page", 1),
        ("completions zsh", 0),
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let done = shop.command(arguments).stdout(Stdio::from(writer)).output();
        assert_eq!(done.unwrap().status.code(), Some(status), "{arguments}");
    }
    assert!(shop.path("page").exists());
}

#[test]
fn watch_takes_a_folder_of_runs() {
    let shop = Workshop::new();
    for name in ["a", "b"] {
        shop.json(&format!("{TRAIN} --steps 1 --out runs/{name}"));
    }
    assert_eq!(shop.json("watch runs")["runs"].as_array().unwrap().len(), 2);
}

#[test]
#[cfg(unix)]
fn no_model_gets_a_name_that_could_not_be_passed_back() {
    use std::os::unix::ffi::OsStrExt;

    let (shop, name) = (Workshop::new(), std::ffi::OsStr::from_bytes(b"run\xff"));
    let done = shop.command(TRAIN).arg("--out").arg(name).output().unwrap();
    assert_eq!(done.status.code(), Some(2));
    assert!(text(&done.stderr).contains("must be UTF-8"));
}

#[test]
#[cfg(unix)]
fn a_named_pipe_is_not_waited_on() {
    let shop = Workshop::new();
    let made = shop.program("mkfifo").arg("pipe.onnx").status();
    assert!(made.unwrap().success());
    shop.refuses("run pipe.onnx", &["not a file"]);
}

#[test]
#[cfg(unix)]
fn under_nohup_a_hang_up_changes_nothing() {
    let shop = Workshop::new();
    let mut command = shop.program("nohup");
    let train = format!("{TRAIN} --steps 200 --out run --json");
    command.arg(env!("CARGO_BIN_EXE_milane"));
    let mut child = command.args(train.split(' ')).spawn().unwrap();
    crate::resuming::under_way(&mut child);
    let mut kill = shop.program("kill");
    let hang_up = kill.args(["-s", "HUP", &child.id().to_string()]).status();
    assert!(hang_up.unwrap().success());
    let result: Value = serde_json::from_slice(&child.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(result["outcome"], "finished");
}
