//! WebNN's rules for contexts, tensors and dispatch, on the CPU.

use milane::{
    Array, Builder, Context, DataType, Device, Error, Executable, Options, PowerPreference, Result,
    Tensor, Type,
};

pub fn cpu() -> Context {
    Context::new(Options {
        threads: 2,
        ..Device::Cpu.into()
    })
    .unwrap()
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    match result {
        Err(Error::Type(message)) if message.contains(words) => {}
        other => panic!("expected a type error that says {words:?}, not {other:?}"),
    }
}

/// `y = relu(a + b)` on 16 floats, and three tensors for it.
fn add_then_relu(context: &Context) -> Result<(Executable, [Tensor; 3])> {
    let (builder, ty) = (Builder::new(), Type::f32([16]));
    let sum = (builder.input("a", ty.clone())? + builder.input("b", ty.clone())?)?;
    let executable = context.build(&builder.build([("y", sum.relu()?)])?)?;
    Ok((
        executable,
        [(); 3].map(|()| context.tensor(ty.clone()).unwrap()),
    ))
}

#[test]
fn hints_are_kept_and_declining_acceleration_gives_the_cpu() -> Result<()> {
    let power_preference = PowerPreference::LowPower;
    let context = Context::new(Options {
        accelerated: false,
        power_preference,
        ..Options::default()
    })?;
    let options = context.options();
    assert_eq!(
        (
            options.device,
            options.accelerated,
            options.power_preference
        ),
        (Device::Cpu, false, power_preference)
    );
    assert!(options.threads > 0);
    Ok(())
}

#[test]
fn an_unknown_or_missing_device_is_an_error() {
    assert!("tpu".parse::<Device>().is_err());
    for device in [Device::Ane, Device::Coreml]
        .into_iter()
        .filter(|_| cfg!(not(target_vendor = "apple")))
    {
        assert!(
            matches!(Context::new(device), Err(Error::NotSupported(reason)) if !reason.is_empty())
        );
    }
}

#[test]
fn an_output_is_the_next_input() -> Result<()> {
    let (executable, [a, one, y]) = add_then_relu(&cpu())?;
    one.write(&[1f32; 16])?;
    for _ in 0..5 {
        executable.dispatch(&[&a, &one], &[&y], &[])?;
        executable.dispatch_named(&[("b", &one), ("a", &y)], &[("y", &a)], &[])?;
    }
    assert_eq!(a.read::<f32>()?, [10.0; 16]);
    Ok(())
}

#[test]
fn a_tensor_may_be_read_twice_but_never_read_and_written() -> Result<()> {
    let (executable, [a, b, y]) = add_then_relu(&cpu())?;
    a.write(&[2f32; 16])?;
    executable.dispatch(&[&a, &a], &[&y], &[])?;
    assert_refused(
        executable.dispatch(&[&b, &y], &[&y.clone()], &[]),
        r#""b" and "y""#,
    );
    assert_eq!(y.read::<f32>()?, [4.0; 16]);
    Ok(())
}

#[test]
fn a_constant_tensor_is_only_read() -> Result<()> {
    let context = cpu();
    let (executable, [a, _, y]) = add_then_relu(&context)?;
    let constant = context.constant_tensor(&Array::new(&[16], vec![3f32; 16])?)?;
    executable.dispatch(&[&a, &constant], &[&y], &[])?;
    assert_eq!(y.read::<f32>()?, [3.0; 16]);
    assert_refused(
        executable.dispatch(&[&a, &y], &[&constant], &[]),
        "constant",
    );
    assert_refused(constant.write(&[0f32; 16]), "constant");
    assert_refused(constant.resize(&[1]), "constant");
    Ok(())
}

#[test]
fn a_missing_misshapen_or_foreign_tensor_is_named() -> Result<()> {
    let context = cpu();
    let (executable, [a, b, y]) = add_then_relu(&context)?;
    let wrong = [
        context.tensor(Type::f32([4, 4]))?,
        context.tensor(Type::i32([16]))?,
        cpu().tensor(Type::f32([16]))?,
    ];
    for wrong in &wrong {
        assert_refused(executable.dispatch(&[&a, wrong], &[&y], &[]), r#""b""#);
        assert_refused(executable.dispatch(&[&a, &b], &[wrong], &[]), r#""y""#);
    }
    assert_refused(executable.dispatch(&[&a], &[&y], &[]), "1 were given");
    assert_refused(
        executable.dispatch_named(&[("a", &a)], &[("y", &y)], &[]),
        r#""b" is missing"#,
    );
    assert_refused(
        executable.dispatch_named(&[("a", &a), ("c", &b)], &[("y", &y)], &[]),
        r#"no input "c""#,
    );
    assert_refused(a.write(&[0f32; 15]), "64 bytes, not 60");
    Ok(())
}

#[test]
fn threads_that_share_tensors_in_opposite_roles_neither_deadlock_nor_tear() -> Result<()> {
    let (executable, [a, one, y]) = add_then_relu(&cpu())?;
    one.write(&[1f32; 16])?;
    std::thread::scope(|scope| {
        for (from, to) in [(&a, &y), (&y, &a)].repeat(2) {
            let (executable, one) = (&executable, &one);
            scope.spawn(move || {
                for _ in 0..500 {
                    executable.dispatch(&[from, one], &[to], &[]).unwrap();
                    let values = to.read::<f32>().unwrap();
                    assert!(values[0] >= 1.0 && values == [values[0]; 16]);
                }
            });
        }
    });
    Ok(())
}

/// Nothing is allocated, so memory stays flat however many dispatches follow.
#[test]
fn writing_dispatching_and_reading_allocate_nothing() -> Result<()> {
    let (executable, [a, b, y]) = add_then_relu(&cpu())?;
    let mut values = [0f32; 16];
    b.write(&[1f32; 16])?;
    let mut round = || {
        a.write(&values).unwrap();
        executable.dispatch(&[&a, &b], &[&y], &[]).unwrap();
        y.read_into(&mut values).unwrap();
    };
    round();
    assert_eq!(
        allocation_counter::measure(|| (1..1000).for_each(|_| round())).count_total,
        0
    );
    assert_eq!(values, [1000.0; 16]);
    Ok(())
}

#[test]
fn operands_must_share_a_builder_and_a_type() -> Result<()> {
    let (builder, other) = (Builder::new(), Builder::new());
    let x = builder.input("x", Type::f32([2]))?;
    assert_refused(x + other.input("x", Type::f32([2]))?, "builder");
    assert_refused(x + builder.input("i", Type::i32([2]))?, "float32 and int32");
    Ok(())
}

#[test]
fn one_operand_may_have_two_names_and_one_may_be_an_inputs() -> Result<()> {
    let builder = Builder::new();
    let exact = (1i64 << 53) + 1;
    let y = builder.input("x", Type::new(DataType::I64, [1]))?.neg()?;
    let executable = cpu().build(&builder.build([("x", y), ("again", y)])?)?;
    let expected = Array::new(&[1], vec![exact])?;
    assert_eq!(
        executable.compute(&[("x", &Array::new(&[1], vec![-exact])?)])?,
        [expected.clone(), expected]
    );
    Ok(())
}

#[test]
fn a_port_of_the_graph_as_it_was_built_gets_a_tensor_that_fits() -> Result<()> {
    let builder = Builder::new();
    let folded = (builder.scalar(DataType::F32, 2.0)?.exp()? + 1.0)?;
    let graph = builder.build([(
        "y",
        (builder.input("x", Type::f32([3]))? * folded)?.cast(DataType::I32)?,
    )])?;
    let executable = cpu().build(&graph)?;
    assert_eq!(
        executable.tensor_for(&graph.inputs()[0])?.ty(),
        Type::f32([3])
    );
    assert_eq!(
        executable.tensor_for(&graph.outputs()[0])?.ty(),
        Type::i32([3])
    );
    Ok(())
}

#[test]
fn a_profile_counts_the_calls_between_its_start_and_its_finish() -> Result<()> {
    let context = cpu();
    let (executable, [a, b, y]) = add_then_relu(&context)?;
    let dispatch = || executable.dispatch(&[&a, &b], &[&y], &[]);
    dispatch()?;
    context.start_profile();
    dispatch().and(dispatch())?;
    let [step] = &context.finish_profile()[..] else {
        panic!("the two ops are one step")
    };
    assert!(
        step.name.contains("add") && step.calls == 2 && step.spans[0].end <= step.spans[1].start
    );
    assert_eq!(
        step.time,
        step.spans.iter().map(|span| span.end - span.start).sum()
    );
    dispatch()?;
    assert_eq!(context.finish_profile(), []);
    Ok(())
}
