//! Graphs that are very long or very wide, or that go back and forth between the devices.

use milane::convert::Conversion;
use milane::{Array, Builder, Chip, Context, DataType, Graph, Operand, Precision, Result, Type};

use crate::context::cpu;
use crate::coreml::{graph_of, options};
use crate::neural_engine::{assert_close, engine, noise};

fn devices() -> [Context; 2] {
    [engine(Chip::M4, true), Context::new(options("")).unwrap()]
}

fn input() -> Array {
    noise(&[2, 64], 1.0)
}

fn product(x: Operand<'_>) -> Result<Operand<'_>> {
    x.matmul(x.builder().constant(noise(&[64, 64], 0.1))?)
}

/// Runs `graph` on `context`, and gives the number of programs that it takes there.
fn programs(context: &Context, graph: &Graph) -> Result<usize> {
    let (executable, x) = (context.build(graph)?, input());
    let expected = cpu().build(graph)?.compute(&[("x", &x)])?;
    for (result, expected) in executable.compute(&[("x", &x)])?.iter().zip(&expected) {
        assert_close(result, expected, context.description());
    }
    let plan = executable.explain(&[])?;
    assert!(plan.fallbacks.is_empty(), "{plan}");
    Ok(plan.pieces.iter().filter(|piece| piece.on_device).count())
}

#[test]
fn a_long_chain_needs_no_deep_stack() {
    let work = || {
        let graph = graph_of(Type::f32([2, 64]), |x| {
            (0..2000).try_fold(product(x)?, |y, _| (y.tanh()? * 0.5)? + x)
        });
        for context in devices() {
            assert_eq!(programs(&context, &graph)?, 1);
        }
        Conversion::new(&cpu(), &graph, &Default::default(), Precision::F16).map(drop)
    };
    let thread = std::thread::Builder::new().stack_size(512 << 10);
    thread.spawn(work).unwrap().join().unwrap().unwrap();
}

#[test]
fn a_wide_fan_is_cut_only_where_the_engine_has_no_more_ports() -> Result<()> {
    let builder = Builder::new();
    let y = product(builder.input("x", Type::f32([2, 64]))?)?;
    let output = |at: i32| Ok((at.to_string(), y.linear(1.0 + f64::from(at) / 64.0, 0.0)?));
    let graph = builder.build((1..600).map(output).collect::<Result<Vec<_>>>()?)?;
    let [engine, core_ml] = devices();
    assert_eq!(
        [programs(&engine, &graph)?, programs(&core_ml, &graph)?],
        [3, 1]
    );
    Ok(())
}

#[test]
fn a_graph_that_keeps_changing_sides_gets_a_bounded_number_of_programs() -> Result<()> {
    let graph = graph_of(Type::f32([2, 64]), |x| {
        (0..100).try_fold(x, |y, _| {
            (product(y)? * 0.5 + x)?
                .sin()?
                .cast(DataType::Bf16)?
                .cast(DataType::F32)
        })
    });
    for context in devices() {
        assert_eq!(programs(&context, &graph)?, 64);
    }
    Ok(())
}
