//! Valid programs that the compiler refuses.

use milane_apple::Chip::{self, M1, M2, M3, M4, M5};
use milane_apple::ane::driver::Error;
use milane_apple::ane::{Feature, probe};
use milane_mil::{Builder, DType, Op, Program, Reduce, Tensor, Text, Type, Window};
use milane_sim::Rule;

use crate::support::*;

const X: &[usize] = &[1, 2, 1, 96];

fn compiles(chip: Chip, rules: &[Rule], text: &Text) -> bool {
    match load(&engine(chip, rules), text) {
        Ok(_) => true,
        Err(Error::Compile(message))
            if message.contains("ANECCompile() FAILED: CompilationFailure") =>
        {
            false
        }
        Err(other) => panic!("{other}"),
    }
}

fn chips_that_compile(text: &Text) -> Vec<Chip> {
    Chip::ALL
        .into_iter()
        .filter(|&chip| compiles(chip, &[], text))
        .collect()
}

fn with_ports(dtype: DType) -> Text {
    let mut b = Builder::new("main");
    let x = b.input("x", Type::new(dtype, X)).unwrap();
    let y = b
        .cast(x, DType::F16)
        .and_then(|x| b.tanh(x))
        .and_then(|y| b.cast(y, dtype));
    b.output("y", y.unwrap()).unwrap();
    Program::from(b.finish().unwrap()).to_text()
}

fn conv(batch: usize, channels: usize, constant_weight: bool) -> Text {
    text(&[&[batch, channels, 1, 1], &[1, channels, 1, 1]], |b, x| {
        let ones = b.constant(Tensor::f16_from_f32(
            [1, channels, 1, 1],
            &vec![1.0; channels],
        )?);
        b.conv(
            x[0],
            if constant_weight { ones } else { x[1] },
            None,
            Window::default(),
        )
    })
}

#[test]
fn axes_have_limits() {
    let tanh = |shape: &[usize]| chips_that_compile(&text(&[shape], |b, x| b.tanh(x[0])));
    assert_eq!(tanh(&[1, 65536, 1, 1]), Chip::ALL);
    assert_eq!(tanh(&[1, 1, 1, 16384]), Chip::ALL);
    assert_eq!(tanh(&[1, 1, 1, 16416]), [M4, M5]);
    assert_eq!(tanh(&[1, 1, 16385, 1]), [M4, M5]);
    assert_eq!(tanh(&[1, 65537, 1, 1]), []);
    assert_eq!(tanh(&[1; 6]), []);
}

#[test]
fn ports_have_few_types() {
    assert_eq!(chips_that_compile(&with_ports(DType::F32)), [M3, M4, M5]);
    assert_eq!(chips_that_compile(&with_ports(DType::Bool)), []);
    assert_eq!(chips_that_compile(&with_ports(DType::I32)), []);
}

#[test]
fn concat_along_the_width_fails_on_the_m2_and_m3() {
    let concat = |axis| chips_that_compile(&text(&[X], |b, x| b.concat(&[x[0], x[0]], axis)));
    assert_eq!(concat(1), Chip::ALL);
    assert_eq!(concat(3), [M1, M4, M5]);
}

#[test]
fn conv_has_limits() {
    assert!(compiles(M4, &[], &conv(2, 4, true)));
    assert!(!compiles(M4, &[], &conv(2, 4, false)));
    assert!(!compiles(M4, &[], &conv(1, 32000, true)));
}

#[test]
fn known_compiler_faults_fail() {
    let zeroed = text(&[X], |b, x| {
        b.reduce(Reduce::Sum, x[0], &[1], true)
            .and_then(|sum| b.mul(sum, 0.0))
    });
    assert_eq!(chips_that_compile(&zeroed), []);
    let epsilon = Tensor::scalar(DType::F16, 0.001);
    let normed = text(&[X], |b, x| {
        b.push(Op::LayerNorm {
            x: x[0],
            axes: vec![3],
            gamma: None,
            beta: None,
            epsilon,
        })
    });
    assert_eq!(chips_that_compile(&normed), [M3, M4, M5]);
}

#[test]
fn indexing_is_left_to_the_host() {
    let gather = text(&[X], |b, x| {
        let indices = b.constant(Tensor::from_values(Type::new(DType::I32, [1]), [0.0])?);
        b.gather(x[0], indices, 1)
    });
    assert_eq!(chips_that_compile(&gather), []);
}

#[test]
fn each_disputed_rule_refuses_its_form() {
    let cases = [
        (Rule::HalfPorts, with_ports(DType::F32)),
        (
            Rule::NoConcat,
            text(&[X], |b, x| b.concat(&[x[0], x[0]], 1)),
        ),
        (Rule::PlainConv, conv(1, 4, false)),
        (
            Rule::PowerOfTwoSoftmax,
            text(&[X], |b, x| b.softmax(x[0], 3)),
        ),
        (Rule::ProvenOps, text(&[X], |b, x| b.exp(x[0]))),
        (
            Rule::NoLayoutOps,
            text(&[X], |b, x| b.transpose(x[0], &[0, 2, 1, 3])),
        ),
    ];
    for (rule, text) in cases {
        assert!(
            compiles(M4, &[], &text) && !compiles(M4, &[rule], &text),
            "{rule:?}"
        );
    }
}

#[test]
fn a_process_has_119_compiles_and_the_cache_outlasts_them() {
    let ane = engine(M2, &[]);
    for factor in 0..119 {
        load(&ane, &scaling(64, factor.into())).unwrap();
    }
    assert!(matches!(
        load(&ane, &scaling(64, 119.0)),
        Err(Error::Exhausted(_))
    ));
    assert!(load(&ane, &scaling(64, 7.0)).is_ok());
}

#[test]
fn at_most_128_programs_are_loaded() {
    let (ane, text) = (engine(M1, &[]), scaling(64, 2.0));
    let mut programs: Vec<_> = (0..128).map(|_| load(&ane, &text).unwrap()).collect();
    assert!(refusal(&ane, &text).contains("Program load failure"));
    programs.pop();
    assert!(load(&ane, &text).is_ok());
}

#[test]
fn the_probes_find_what_the_rules_say() {
    let found = |chip, rules: &[Rule]| {
        let report = probe::run(&engine(chip, rules));
        assert!(report.usable().is_ok(), "{report:?}");
        report.capabilities
    };
    let (m3, m5) = (found(M3, &[]), found(M5, &[]));
    for feature in [
        Feature::LongAxes,
        Feature::SubnormalProducts,
        Feature::OverflowIsInfinite,
    ] {
        assert!(!m3.has(feature) && m5.has(feature), "{feature:?}");
    }
    let worst = found(M5, &Rule::worst().collect::<Vec<_>>());
    for feature in [
        Feature::SeparateInputs,
        Feature::ConcatChannels,
        Feature::AnyWidth,
        Feature::Exp,
    ] {
        assert!(m3.has(feature) && !worst.has(feature), "{feature:?}");
    }
    assert!(worst.has(Feature::SeveralOutputs));
}

#[test]
fn constants_beyond_the_address_window_fail_to_load() {
    let mut program = text(&[&[1, 1, 1, 1024]], |b, x| {
        let ty = Type::new(DType::I8, [1, 1, 1024, 1024]);
        let levels = Tensor::new(ty, vec![1; 1 << 20])?;
        let scale = Tensor::scalar(DType::F16, 1.0);
        let weight = b.affine_dequantize(levels, scale, 0)?;
        b.set_name(weight, "weight")?;
        b.add(x[0], weight)
    });
    let line = program
        .source
        .lines()
        .find(|line| line.contains("constexpr"))
        .unwrap();
    let copies = (0..2048).map(|copy| line.replacen(" weight =", &format!(" w{copy} ="), 1));
    program.source = program
        .source
        .replace(line, &(copies.collect::<String>() + line));
    assert!(refusal(&engine(M4, &[]), &program).contains("0x20004"));
}
