use milane_graph::{Array, Builder, DataType, Format, Precision, Result, Role, Type, Update};

use crate::support::{check, cpu, run, step_names};

const STAGED: Role = Role::Weight {
    format: Format::F32,
    transposed_too: true,
};

#[test]
fn row_updates_clamp_their_rows_and_take_effect_in_order() -> Result<()> {
    let cases = [
        (Update::SetRows, [40, 40, 1, 1, 30, 30]),
        (Update::AddRows, [41, 41, 1, 1, 61, 61]),
    ];
    let tensors = [
        (DataType::F32, Role::Cache),
        (DataType::F32, STAGED),
        (DataType::F16, Role::Plain),
        (DataType::U8, Role::Plain),
    ];
    for ((how, expected), (dtype, role)) in cases
        .into_iter()
        .flat_map(|case| tensors.map(|tensor| (case, tensor)))
    {
        let array = |values: &[i32]| {
            let bytes: Vec<u8> = values
                .iter()
                .flat_map(|&value| milane_graph::Number::from(value).to_bytes(dtype))
                .collect();
            Array::from_bytes(Type::new(dtype, [values.len() / 2, 2]), bytes)
        };
        let builder = Builder::new();
        let rows = builder.constant(Array::new(&[4], vec![2, -1, 7, -9])?)?;
        let value = builder.constant(array(&[10, 10, 20, 20, 30, 30, 40, 40])?)?;
        builder
            .state("table", Type::new(dtype, [3, 2]), role)?
            .update_rows(how, value, rows)?;
        assert_eq!(
            run(
                &cpu(Precision::F32),
                &builder.build_updates()?,
                &[array(&[1; 6])?]
            ),
            [array(&expected)?]
        );
    }
    Ok(())
}

#[test]
fn views_of_a_state_keep_its_old_value() -> Result<()> {
    for (role, how) in [Role::Plain, STAGED]
        .into_iter()
        .flat_map(|role| [(role, Update::Set), (role, Update::Add)])
    {
        let builder = Builder::new();
        let state = builder.state("state", Type::f32([4, 4]), role)?;
        let (flat, flipped) = (state.reshape([16])?, state.transpose([1, 0])?);
        let state = state.update(how, flipped)?;
        let state = state.update(how, state)?;
        let state = state.update(how, state.matmul(state)?)?;
        check(&builder.build([("old", flat.exp()?), ("new", (state + flipped)?)])?);
    }
    Ok(())
}

#[test]
fn a_value_is_computed_into_its_state_only_when_nothing_reads_the_old_one() -> Result<()> {
    for (reads_old, steps) in [(false, 1), (true, 3)] {
        let builder = Builder::new();
        let (x, state) = (
            builder.input("x", Type::f32([4, 4]))?,
            builder.state("state", Type::f32([4, 4]), Role::Plain)?,
        );
        let product = x.matmul(x)?;
        let old = if reads_old {
            Some(("old", state.exp()?))
        } else {
            None
        };
        state.update(Update::Set, product)?;
        let graph = builder.build(old)?;
        assert_eq!(step_names(&cpu(Precision::F32), &graph).len(), steps);
        check(&graph);
    }
    Ok(())
}
