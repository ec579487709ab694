//! Malformed text and weight files.

use milane_apple::Chip::M4;
use milane_apple::ane::driver::Error;
use milane_mil::{Tensor, Text};

use crate::support::*;

fn sample() -> Text {
    text(&[&[1, 1, 2, 2]], |b, x| {
        let weight = b.constant(Tensor::f16_from_f32([1, 1, 2, 2], &[1.0, 2.0, 3.0, 4.0])?);
        let y = b.matmul(weight, x[0], false, false)?;
        b.mul(y, -0.375)
    })
}

fn edited(old: &str, new: &str) -> Text {
    let text = sample();
    assert!(
        text.source.contains(old),
        "{old} is not in\n{}",
        text.source
    );
    Text {
        source: text.source.replace(old, new),
        ..text
    }
}

fn invalid(text: &Text) -> String {
    match load(&engine(M4, &[]), text) {
        Err(Error::InvalidProgram(message)) if message.contains("InvalidMILProgram") => message,
        other => panic!("{:?} for\n{}", other.err(), text.source),
    }
}

#[test]
fn equivalent_spellings_give_the_same_values() {
    for text in [
        sample(),
        edited("-0x1.8p-2", "-3.75e-1"),
        edited("transpose_x = p1", "transpose_x = bool(false)"),
        edited(" = ", "="),
        edited("\n", "\r\n\r\n"),
    ] {
        let y = run(
            &engine(M4, &[]),
            &text,
            &[surface(&[8.0, 0.0, 0.0, 8.0], 2)],
            [2, 2],
        );
        assert_eq!(y.unwrap(), [-3.0, -6.0, -9.0, -12.0]);
    }
}

#[test]
fn each_fault_in_the_text_is_named() {
    for (old, new, cause) in [
        (
            "transpose_x = p1",
            "transpose_x = false",
            "model.mil:7: a bare false",
        ),
        (
            "transpose_x = p1, ",
            "",
            "Required param 'transpose_x' is missing",
        ),
        (
            "transpose_x = p1",
            "transpose_x = p1, bias = p1",
            "'bias' is unknown",
        ),
        (
            "transpose_x = p1",
            "transpose_x = i00",
            "must be a constant bool",
        ),
        (
            "[1, 1, 2, 2]> o00",
            "[1, 1, 2, 3]> o00",
            "declared tensor<fp16, [1, 1, 2, 3]> but is",
        ),
        ("y = i00", "y = nowhere", "\"nowhere\" is not defined"),
        ("> v2 =", "> v1 =", "defined twice"),
        ("-> (o00)", "-> (i00)", "not the result of an op"),
        ("= matmul(", "= einsum(", "einsum"),
        ("uint64(64)", "uint64(128)", "no record lies there"),
        ("weights/w", "weights/../w", "no weight file"),
    ] {
        let message = invalid(&edited(old, new));
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn each_fault_in_a_weight_file_is_named() {
    for (offset, byte, cause) in [
        (4, 1, "version"),
        (64, 0, "sentinel"),
        (68, 4, "type 4"),
        (74, 8, "holds 524296 bytes"),
        (80, 0, "at 0"),
    ] {
        let mut text = sample();
        for file in text.weights.values_mut() {
            let mut bytes = file.to_vec();
            bytes[offset] = byte;
            *file = bytes.into();
        }
        let message = invalid(&text);
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn damaged_text_never_panics() {
    let (text, mut rng) = (sample(), fastrand::Rng::with_seed(1));
    for cut in (0..text.source.trim_end().len()).step_by(7) {
        invalid(&Text {
            source: text.source[..cut].into(),
            ..text.clone()
        });
        let mut source = text.source.clone();
        source.replace_range(
            cut..=cut,
            rng.choice(["é", "0", "-", "[", "99999999999", ",", "\""])
                .unwrap(),
        );
        drop(load(
            &engine(M4, &[]),
            &Text {
                source,
                ..text.clone()
            },
        ));
    }
}

#[test]
fn text_beyond_the_limits_is_refused() {
    let deep = format!("tensor<fp16, [{}2, 2]>", "1, ".repeat(15));
    assert!(invalid(&edited("tensor<fp16, [1, 1, 2, 2]>", &deep)).contains("more than 16 axes"));
    let source = " ".repeat((256 << 20) + 1);
    let long = refusal(&engine(M4, &[]), &Text { source, ..sample() });
    assert!(long.contains("larger than 256 MiB"), "{long}");
}
