//! The Core ML backend, on the simulator.

use std::fs;
use std::path::Path;

use milane::ops::{Attention, AttentionMask};
use milane::{
    Array, Builder, ComputeUnits, Context, CoreMlOptions, CoreMlRoute, CoreMlStatistics, DataType,
    Device, Dim, Graph, Operand, Options, PowerPreference, Result, Role, Type, Update,
};

/// A context with no cache, whose simulator plays `faults`.
pub fn options(faults: &str) -> Options {
    let coreml = CoreMlOptions {
        cache_bytes: 0,
        ..CoreMlOptions::default()
    };
    Options {
        device: Device::CoremlSim,
        simulate: Some(faults.into()),
        threads: 1,
        coreml,
        ..Options::default()
    }
}

fn cached(faults: &str, cache: &Path) -> Options {
    Options {
        coreml: CoreMlOptions {
            cache: Some(cache.into()),
            ..CoreMlOptions::default()
        },
        ..options(faults)
    }
}

fn statistics(context: &Context) -> CoreMlStatistics {
    context.coreml().unwrap().statistics()
}

/// `y = body(x)`.
pub fn graph_of(ty: Type, body: impl Fn(Operand<'_>) -> Result<Operand<'_>>) -> Graph {
    let builder = Builder::new();
    builder
        .build([("y", body(builder.input("x", ty).unwrap()).unwrap())])
        .unwrap()
}

fn times(factor: f64) -> Graph {
    graph_of(Type::f32([2, 3]), |x| x * factor)
}

pub fn compute(options: Options, graph: &Graph, x: &Array) -> Result<Array> {
    Ok(Context::new(options)?
        .build(graph)?
        .compute(&[("x", x)])?
        .remove(0))
}

fn six() -> Array {
    Array::new(&[2, 3], vec![1f32, 2.0, 3.0, 4.0, 5.0, 6.0]).unwrap()
}

/// The route that worked, with the routes that failed before it.
fn load(options: Options, graph: &Graph) -> Result<(CoreMlRoute, ComputeUnits, Vec<CoreMlRoute>)> {
    let context = Context::new(options)?;
    context.build(graph)?;
    let load = context.coreml().unwrap().loads().remove(0);
    Ok((
        load.route,
        load.units,
        load.failed.iter().map(|attempt| attempt.route).collect(),
    ))
}

fn entries(folder: &Path) -> usize {
    fs::read_dir(folder).unwrap().count()
}

#[test]
fn hints_choose_the_compute_units() {
    let units = |accelerated, power_preference, chosen| {
        let mut options = Options {
            accelerated,
            power_preference,
            ..options("")
        };
        options.coreml.units = chosen;
        load(options, &times(2.0)).unwrap().1
    };
    assert_eq!(
        units(false, PowerPreference::LowPower, None),
        ComputeUnits::Cpu
    );
    assert_eq!(
        units(true, PowerPreference::Default, None),
        ComputeUnits::Gpu
    );
    assert_eq!(
        units(true, PowerPreference::HighPerformance, None),
        ComputeUnits::Gpu
    );
    assert_eq!(
        units(true, PowerPreference::LowPower, None),
        ComputeUnits::Ane
    );
    assert_eq!(
        units(false, PowerPreference::Default, "all".parse().ok()),
        ComputeUnits::All
    );
}

#[test]
fn a_model_is_compiled_once_and_a_damaged_one_again() {
    let cache = tempfile::tempdir().unwrap();
    let route = || load(cached("", cache.path()), &times(2.0)).unwrap();
    assert_eq!(route().0, CoreMlRoute::Compiled);
    assert_eq!(route().0, CoreMlRoute::Cached);
    let entry = fs::read_dir(cache.path())
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    fs::remove_dir_all(entry.join("model.mlmodelc/Data")).unwrap();
    assert_eq!(
        route(),
        (
            CoreMlRoute::Compiled,
            ComputeUnits::Gpu,
            vec![CoreMlRoute::Cached]
        )
    );
    assert_eq!((route().0, entries(cache.path())), (CoreMlRoute::Cached, 1));
}

#[test]
fn the_cache_keeps_to_its_bound_but_spares_models_in_use() {
    let cache = tempfile::tempdir().unwrap();
    let mut options = cached("", cache.path());
    options.coreml.cache_bytes = 1;
    let context = Context::new(options).unwrap();
    let in_use = context.build(&times(2.0)).unwrap();
    for factor in 3..7 {
        context.build(&times(factor.into())).unwrap();
    }
    assert_eq!(entries(cache.path()), 2);
    assert_eq!(
        in_use.compute(&[("x", &six())]).unwrap()[0]
            .values::<f32>()
            .unwrap()[5],
        12.0
    );
}

#[test]
fn contexts_that_race_share_one_cache_entry() {
    let cache = tempfile::tempdir().unwrap();
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| assert_eq!(load(cached("", cache.path()), &times(2.0)).unwrap().2, []));
        }
    });
    assert_eq!(entries(cache.path()), 1);
}

#[test]
fn loads_fall_back_to_the_other_route_and_then_to_the_cpu() {
    use CoreMlRoute::{Compiled, Memory, Temporary};
    let with = |faults| {
        load(
            cached(faults, tempfile::tempdir().unwrap().path()),
            &times(2.0),
        )
        .unwrap()
    };
    assert_eq!(
        with("fail-compile"),
        (Memory, ComputeUnits::Gpu, vec![Compiled])
    );
    assert_eq!(
        with("fail-load"),
        (Memory, ComputeUnits::Gpu, vec![Compiled])
    );
    assert_eq!(
        with("fail-accelerated-load"),
        (Compiled, ComputeUnits::Cpu, vec![Compiled, Memory])
    );

    let not_a_folder = tempfile::NamedTempFile::new().unwrap();
    let unwritable = |faults, graph| load(cached(faults, not_a_folder.path()), &graph).unwrap().0;
    assert_eq!(unwritable("", times(2.0)), Memory);
    assert_eq!(unwritable("fail-memory-load", times(2.0)), Temporary);
    // From memory, a product of integers loses its low bits.
    assert_eq!(
        unwritable("", graph_of(Type::i32([4]), |x| x.clamp(0, 9)? * 3.0)),
        Temporary
    );
}

#[test]
fn failures_carry_core_mls_message_and_leave_no_files() {
    let cache = tempfile::tempdir().unwrap();
    for (faults, words) in [
        ("fail-compile,fail-memory-load", "could not compile"),
        ("fail-load,fail-memory-load", "CPU only, from memory"),
    ] {
        let message = load(cached(faults, cache.path()), &times(2.0))
            .unwrap_err()
            .to_string();
        assert!(
            message.contains(words) && message.contains("injected fault"),
            "{message}"
        );
        assert_eq!(entries(cache.path()), 0);
    }
    let message = compute(options("fail-evaluate"), &times(2.0), &six())
        .unwrap_err()
        .to_string();
    assert!(
        message.contains("failed to run the model: injected fault"),
        "{message}"
    );
}

#[test]
fn a_folder_for_compiled_models_keeps_them_or_is_an_error() {
    let (folder, file) = (
        tempfile::tempdir().unwrap(),
        tempfile::NamedTempFile::new().unwrap(),
    );
    let keeping = |path: &Path| {
        let mut options = options("");
        options.coreml.compiled = Some(path.into());
        Context::new(options).unwrap()
    };
    let context = keeping(folder.path());
    context.build(&times(2.0)).unwrap();
    let path = context.coreml().unwrap().loads().remove(0).path.unwrap();
    assert!(path.starts_with(folder.path()) && path.ends_with("model.mlmodelc") && path.is_dir());
    assert!(
        keeping(file.path())
            .build(&times(2.0))
            .unwrap_err()
            .to_string()
            .contains("cannot keep")
    );
}

#[test]
fn outputs_are_right_however_core_ml_returns_them() {
    let builder = Builder::new();
    let x = builder.input("x", Type::f32([2, 3])).unwrap();
    let outputs = [
        ("a", x * 2.0),
        ("b", x.cast(DataType::F16)),
        ("c", x.greater(x.scalar(3).unwrap())),
        ("d", x.arg_max(1, false, DataType::I64)),
    ];
    let graph = builder
        .build(outputs.map(|(name, output)| (name, output.unwrap())))
        .unwrap();
    let results = |context: &Context| {
        context
            .build(&graph)
            .unwrap()
            .compute(&[("x", &six())])
            .unwrap()
    };
    let expected = results(&Context::new(Device::Cpu).unwrap());
    // The rules, then reuse and backings; then direct bindings, and backings proposed and accepted.
    let settings = [
        ("", true, true, [1, 2, 2]),
        ("", true, false, [1, 0, 0]),
        ("", false, true, [0, 0, 0]),
        ("decline-backings,stride-outputs", true, true, [1, 2, 0]),
        (
            "decline-backings,alias-outputs,widen-outputs",
            true,
            true,
            [1, 2, 0],
        ),
    ];
    for (rules, reuse, backings, counts) in settings {
        let mut options = options(rules);
        (options.coreml.reuse, options.coreml.backings) = (reuse, backings);
        let context = Context::new(options).unwrap();
        assert_eq!(results(&context), expected, "{rules}");
        let seen = statistics(&context);
        assert_eq!(
            [
                seen.direct_bindings,
                seen.backings_proposed,
                seen.backings_accepted
            ],
            counts,
            "{rules}"
        );
    }
}

#[test]
fn a_decode_loop_over_two_caches_allocates_and_copies_nothing() -> Result<()> {
    const STEPS: usize = 8;
    let (builder, cache) = (Builder::new(), Type::new(DataType::F16, [1, 64, 2, 64]));
    let new = builder.input("new", cache.with_shape([1, 1, 2, 64]))?;
    let slot = builder.input("slot", Type::i32([1, 1, 2]))?;
    let keys = builder
        .input("past_keys", cache.clone())?
        .scatter_nd(slot, new)?;
    let values = builder
        .input("past_values", cache.clone())?
        .scatter_nd(slot, new)?;
    let mixed = new.attention(
        keys,
        values,
        AttentionMask::default(),
        Attention {
            scale: 0.125,
            causal: false,
        },
    )?;
    let graph = builder.build([("mixed", mixed), ("keys", keys), ("values", values)])?;

    let context = Context::new(options(""))?;
    let executable = context.build(&graph)?;
    let graph = executable.graph();
    let [new, slot, mixed] = [&graph.inputs()[0], &graph.inputs()[1], &graph.outputs()[0]]
        .map(|port| executable.tensor_for(port).unwrap());
    let sets = [(); 2].map(|()| [(); 2].map(|()| context.tensor(cache.clone()).unwrap()));
    let mut warm = statistics(&context);
    for step in 0..STEPS {
        if step == 2 {
            warm = statistics(&context);
        }
        let (past, present) = (&sets[step % 2], &sets[1 - step % 2]);
        new.write(&[step as f32; 128])?;
        slot.write(&[0, step as i32])?;
        executable.dispatch(
            &[&new, &slot, &past[0], &past[1]],
            &[&mixed, &present[0], &present[1]],
            &[],
        )?;
    }
    let (now, steps) = (statistics(&context), STEPS as u64 - 2);
    assert_eq!(
        (now.allocations, now.views, now.bytes_copied, now.host_reads),
        (warm.allocations, warm.views, 0, 0)
    );
    assert_eq!(now.host_bytes - warm.host_bytes, steps * (2 * 128 + 8));
    assert_eq!(now.backings_accepted - warm.backings_accepted, steps * 3);
    let rows: Vec<_> = sets[0][0]
        .read::<f32>()?
        .into_iter()
        .step_by(128)
        .take(STEPS + 1)
        .collect();
    assert_eq!(rows, [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 0.0]);
    Ok(())
}

#[test]
fn a_resize_within_capacity_rebuilds_only_the_view() -> Result<()> {
    let (context, ty) = (Context::new(options(""))?, Type::f32([Dim::named("n", 8)]));
    let executable = context.build(&graph_of(ty.clone(), |x| x + 1.0))?;
    let (x, y) = (context.tensor(ty.clone())?, context.tensor(ty)?);
    for len in [8, 3, 5] {
        x.write_array(&Array::new(&[len], vec![1f32; len])?)?;
        executable.dispatch(&[&x], &[&y], &[])?;
        assert_eq!(y.read::<f32>()?, vec![2.0; len]);
    }
    let seen = statistics(&context);
    assert_eq!((seen.allocations, seen.views, seen.bytes_copied), (2, 6, 0));
    Ok(())
}

#[test]
fn a_cache_is_read_and_updated_with_one_prediction() -> Result<()> {
    let builder = Builder::new();
    let (mut x, row) = (
        builder.input("x", Type::f32([1, 2]))?,
        builder.input("row", Type::i32([1]))?,
    );
    for name in ["first", "second"] {
        let cache = builder.state(name, Type::f32([4, 2]), Role::Cache)?;
        x = cache
            .update_rows(Update::SetRows, x, row)?
            .reduce_sum([0], true)?;
    }
    let (graph, context) = (builder.build([("y", x)])?, Context::new(options(""))?);
    let executable = context.build(&graph)?;
    let graph = executable.graph();
    let ports = graph
        .inputs()
        .iter()
        .chain(graph.outputs())
        .chain(graph.states());
    let tensors = ports
        .map(|port| executable.tensor_for(port))
        .collect::<Result<Vec<_>>>()?;
    tensors[0].write(&[1f32, 10.0])?;
    for row in 0..3 {
        tensors[1].write(&[row])?;
        executable.dispatch(
            &[&tensors[0], &tensors[1]],
            &[&tensors[2]],
            &[&tensors[3], &tensors[4]],
        )?;
    }
    assert_eq!(
        (tensors[2].read::<f32>()?, statistics(&context).predictions),
        (vec![6.0, 60.0], 3)
    );
    Ok(())
}

#[test]
fn any_name_works_and_stays_the_users() -> Result<()> {
    let names = [
        "a b",
        "a_b",
        "a-b",
        "私🙂",
        "state",
        "fp16",
        "0",
        "\"); drop\n",
        "unused",
        "v0",
    ];
    let builder = Builder::new();
    let output = |(at, name)| {
        Ok((
            names[(at + 1) % names.len()],
            (builder.input(name, Type::f32([1]))? + 0.5)?,
        ))
    };
    let graph = builder.build(
        names
            .into_iter()
            .enumerate()
            .map(output)
            .collect::<Result<Vec<_>>>()?,
    )?;
    let arrays: Vec<_> = (0..names.len())
        .map(|at| Array::new(&[1], vec![at as f32]).unwrap())
        .collect();
    let context = Context::new(options(""))?;
    let executable = context.build(&graph)?;
    let results = executable.compute(&Vec::from_iter(names.into_iter().zip(&arrays)))?;
    for (at, (port, result)) in executable.graph().outputs().iter().zip(results).enumerate() {
        assert_eq!(
            (&*port.name, result.values::<f32>()?),
            (names[(at + 1) % names.len()], &[at as f32 + 0.5][..])
        );
    }
    assert_eq!(statistics(&context).predictions, 1);
    Ok(())
}

#[test]
fn the_simulator_keeps_nothing_in_the_users_cache() -> Result<()> {
    let context = Context::new(Device::CoremlSim)?;
    context.build(&times(2.0))?;
    let kept = context.coreml().unwrap().loads().remove(0).path;
    assert_eq!(kept.is_some(), std::env::var_os("MILANE_CACHE").is_some());
    Ok(())
}

#[test]
fn a_look_up_converts_only_the_rows_that_it_finds() -> Result<()> {
    let lookup = |dtype| -> Result<Vec<String>> {
        let builder = Builder::new();
        let table = builder.input("table", Type::new(dtype, [1000, 8]))?;
        let rows = table.gather(builder.input("ids", Type::i32([2]))?, 0)?;
        let graph = builder.build([("y", rows.cast(DataType::F32)?.tanh()?)])?;
        let mut options = Options {
            precision: milane::Precision::F16,
            ..options("")
        };
        options.coreml.placement = true;
        let context = Context::new(options)?;
        let executable = context.build(&graph)?;
        let [table, ids, y] = [&graph.inputs()[0], &graph.inputs()[1], &graph.outputs()[0]]
            .map(|port| executable.tensor_for(port).unwrap());
        table.write(&[0.5f32; 8000])?;
        let before = context.counters().unwrap();
        executable.dispatch(&[&table, &ids], &[&y], &[])?;
        assert!((context.counters().unwrap() - before).host_bytes < 1000);
        assert!(
            y.read::<f32>()?
                .iter()
                .all(|y| (y - 0.5f32.tanh()).abs() < 1e-3)
        );
        let forecasts = context.coreml().unwrap().loads().remove(0).placement;
        Ok(Vec::from_iter(
            forecasts.into_iter().map(|it| it.placement.op),
        ))
    };
    assert!(!lookup(DataType::Bf16)?.contains(&"gather".into()));
    let ops = lookup(DataType::F32)?;
    let position = |op| ops.iter().position(|it| it == op).unwrap();
    assert!(position("gather") < position("cast"), "{ops:?}");
    Ok(())
}
