//! Named dimensions, and tensors that change shape.

use milane::{Array, Builder, Context, Dim, Executable, Result, Type};

use crate::context::{assert_refused, cpu};

const MAX_ROWS: usize = 200;

/// `doubled = 2x` and the sum of each column, for `x[rows, 2]`.
fn doubled_and_sums(context: &Context) -> Result<Executable> {
    let builder = Builder::new();
    let x = builder.input("x", Type::f32([Dim::named("rows", MAX_ROWS), 2.into()]))?;
    context.build(&builder.build([("doubled", (x * 2.0)?), ("sums", x.reduce_sum([0], false)?)])?)
}

fn ones(rows: usize) -> Result<Array> {
    Array::new(&[rows, 2], vec![1f32; 2 * rows])
}

#[test]
fn outputs_follow_the_inputs_size_down_to_zero() -> Result<()> {
    let executable = doubled_and_sums(&cpu())?;
    let graph = executable.graph();
    let [x, doubled, sums] = [&graph.inputs()[0], &graph.outputs()[0], &graph.outputs()[1]]
        .map(|port| executable.tensor_for(port).unwrap());
    for rows in [3, 0, MAX_ROWS, 1, 3] {
        x.write_array(&ones(rows)?)?;
        executable.dispatch(&[&x], &[&doubled, &sums], &[])?;
        assert_eq!(
            doubled.to_array()?,
            Array::new(&[rows, 2], vec![2f32; 2 * rows])?
        );
        assert_eq!(sums.read::<f32>()?, [rows as f32; 2]);
    }
    Ok(())
}

#[test]
fn sizes_past_a_bound_or_a_capacity_or_at_odds_are_refused() -> Result<()> {
    let context = cpu();
    let executable = doubled_and_sums(&context)?;
    assert_refused(executable.compute(&[("x", &ones(MAX_ROWS + 1)?)]), "rows");
    let [x, small, sums] = [Type::f32([3, 2]), Type::f32([2, 2]), Type::f32([2])]
        .map(|ty| context.tensor(ty).unwrap());
    assert_refused(
        executable.dispatch(&[&x], &[&small, &sums], &[]),
        "made for 4 elements",
    );

    let builder = Builder::new();
    let [a, b] =
        ["a", "b"].map(|name| builder.input(name, Type::f32([Dim::named("rows", 8), 2.into()])));
    let sum = context.build(&builder.build([("sum", (a? + b?)?)])?)?;
    assert_refused(sum.compute(&[("a", &ones(2)?), ("b", &ones(3)?)]), "rows");
    Ok(())
}

#[test]
fn a_tensor_resizes_within_its_capacity_without_allocating() -> Result<()> {
    let tensor = cpu().tensor(Type::f32([Dim::named("n", 6)]))?;
    assert_eq!(
        (tensor.capacity(), tensor.read::<f32>()?),
        (6, vec![0.0; 6])
    );
    tensor.write(&[1f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
    let resize = || {
        [&[3][..], &[2, 2]]
            .iter()
            .for_each(|shape| tensor.resize(shape).unwrap())
    };
    assert_eq!(allocation_counter::measure(resize).count_total, 0);
    assert_eq!(tensor.read::<f32>()?, [1.0, 2.0, 3.0, 0.0]);
    for shape in [&[7][..], &[usize::MAX, 2]] {
        assert_refused(tensor.resize(shape), "made for 6 elements");
    }
    Ok(())
}

#[test]
fn reserving_more_keeps_the_shape_and_the_contents() -> Result<()> {
    let tensor = cpu().tensor(Type::i32([1, 2]))?;
    let clone = tensor.clone();
    tensor.write(&[7, 8])?;
    tensor.reserve(&[100, 2])?;
    tensor.reserve(&[1])?;
    assert!(tensor.reserve(&[usize::MAX, 2]).is_err());
    assert_eq!((clone.capacity(), clone.shape()), (200, vec![1, 2]));
    clone.resize(&[2, 2])?;
    assert_eq!(tensor.read::<i32>()?, [7, 8, 0, 0]);
    Ok(())
}

#[test]
fn recent_shapes_stay_compiled_and_old_ones_give_their_memory_back() -> Result<()> {
    let context = cpu();
    let executable = doubled_and_sums(&context)?;
    let [x, doubled, sums] = [&[MAX_ROWS, 2][..], &[MAX_ROWS, 2], &[2]]
        .map(|shape| context.tensor(Type::f32(shape)).unwrap());
    let visit = |sizes: std::ops::Range<usize>| {
        allocation_counter::measure(|| {
            for rows in sizes {
                x.resize(&[rows, 2]).unwrap();
                executable.dispatch(&[&x], &[&doubled, &sums], &[]).unwrap();
            }
        })
    };
    let first = visit(100..150).bytes_current;
    assert!(visit(150..MAX_ROWS).bytes_current < first / 10);
    assert_eq!(visit(190..MAX_ROWS).count_total, 0);
    Ok(())
}
