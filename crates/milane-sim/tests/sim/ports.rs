//! How surfaces meet ports.

use milane_apple::Chip::M4;
use milane_apple::Surface;
use milane_mil::{Builder, Function, Program, Type};
use milane_sim::Rule;

use crate::support::*;

/// `z = b - a` and `y = b + a`, declared against the order of their names.
fn unsorted(name: &str) -> Function {
    let mut builder = Builder::new(name);
    let [b, a] = ["b", "a"].map(|name| builder.input(name, Type::f16([1, 1, 1, 64])).unwrap());
    let (z, y) = (builder.sub(b, a).unwrap(), builder.add(b, a).unwrap());
    builder.output("z", z).unwrap();
    builder.output("y", y).unwrap();
    builder.finish().unwrap()
}

fn pages(counts: [usize; 2]) -> [Surface; 2] {
    counts.map(|count| Surface::new(count * Surface::PAGE).unwrap())
}

#[test]
fn indices_follow_sorted_names_so_declared_order_swaps_data() {
    let by_position = |rules| {
        let program = load(
            &engine(M4, rules),
            &Program::from(unsorted("main")).to_text(),
        )
        .unwrap();
        let outputs = pages([1, 1]);
        request(
            &*program,
            &[surface(&[5.0; 64], 64), surface(&[2.0; 64], 64)],
            &outputs,
        )
        .evaluate()
        .unwrap();
        outputs.map(|output| read(&output, 1, 64)[0])
    };
    assert_eq!(by_position(&[]), [7.0, -3.0]);
    assert_eq!(by_position(&[Rule::DeclaredOrder]), [3.0, 7.0]);
}

#[test]
fn binding_by_name_is_right_under_every_rule() {
    let both = Program::new(vec![unsorted("main"), unsorted("second")])
        .unwrap()
        .to_text();
    for (rules, function) in [
        (&[][..], "second"),
        (&[Rule::DeclaredOrder], "second"),
        (&[Rule::NoInterface], "main"),
    ] {
        let program = load(&engine(M4, rules), &both).unwrap();
        let (a, b, [y, z]) = (
            surface(&[2.0; 64], 64),
            surface(&[5.0; 64], 64),
            pages([1, 1]),
        );
        let bindings =
            program
                .interface()
                .bind(function, &[("b", &b), ("a", &a)], &[("z", &z), ("y", &y)]);
        program
            .request(bindings.unwrap())
            .unwrap()
            .evaluate()
            .unwrap();
        assert_eq!(
            [y, z].map(|output| read(&output, 1, 64)[0]),
            [7.0, 3.0],
            "{rules:?}"
        );
    }
}

#[test]
fn dense_rows_read_wrong_with_no_error() {
    let text = text(&[&[1, 2, 1, 16]], |b, x| b.mul(x[0], 2.0));
    let second_row = |input| run(&engine(M4, &[]), &text, &[input], [2, 16]).unwrap()[16];
    assert_eq!(second_row(surface(&[1.0; 32], 16)), 2.0);
    assert_eq!(second_row(surface(&[1.0; 32], 32)), 0.0);
}

#[test]
fn a_surface_smaller_than_the_padded_tensor_gives_0x1d() {
    let text = text(&[&[1, 768, 1, 1]], |b, x| b.mul(x[0], 2.0));
    let evaluate = |bytes| {
        run(
            &engine(M4, &[]),
            &text,
            &[Surface::new(bytes).unwrap()],
            [768, 1],
        )
    };
    assert!(evaluate(768 * 64).is_ok());
    assert!(
        evaluate(768 * 2)
            .unwrap_err()
            .to_string()
            .contains("status=0x1d")
    );
}

#[test]
fn an_unbound_port_fails() {
    let program = load(&engine(M4, &[]), &Program::from(unsorted("main")).to_text()).unwrap();
    assert!(
        request(&*program, &pages([1, 1])[..1], &pages([1, 1]))
            .evaluate()
            .is_err()
    );
}

#[test]
fn each_disputed_rule_refuses_its_request() {
    let text = Program::from(unsorted("main")).to_text();
    let runs = |rules: &[Rule], inputs, outputs| {
        request(
            &*load(&engine(M4, rules), &text).unwrap(),
            &pages(inputs),
            &pages(outputs),
        )
        .evaluate()
        .is_ok()
    };
    for (rule, inputs, outputs) in [
        (Rule::OneInput, [4, 4], [4, 4]),
        (Rule::EqualInputs, [4, 5], [4, 4]),
        (Rule::AscendingInputs, [5, 4], [4, 4]),
        (Rule::EqualOutputs, [4, 4], [5, 4]),
        (Rule::DescendingOutputs, [4, 4], [4, 5]),
        (Rule::LargeSurfaces, [4, 4], [2, 2]),
    ] {
        assert!(
            runs(&[], inputs, outputs) && !runs(&[rule], inputs, outputs),
            "{rule:?}"
        );
        assert_eq!(
            runs(&[rule], [4, 4], [4, 4]),
            rule != Rule::OneInput,
            "{rule:?}"
        );
    }
    let takes = |width| {
        run(
            &engine(M4, &[Rule::WidePorts]),
            &scaling(width, 2.0),
            &pages([1, 1])[..1],
            [1, width],
        )
        .is_ok()
    };
    assert_eq!([32, 64, 80, 96].map(takes), [false, true, false, true]);
}
