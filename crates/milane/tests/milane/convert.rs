//! Graphs as Core ML packages.

use std::fs;

use milane::convert::{Choices, Comparison, Conversion};
use milane::{Array, ComputeUnits, Context, DataType, Dim, Graph, Precision, Result, Type};

use crate::coreml::{self, graph_of};

fn context() -> Context {
    let mut options = coreml::options("");
    (options.coreml.units, options.coreml.placement) = (Some(ComputeUnits::Ane), true);
    Context::new(options).unwrap()
}

fn convert(graph: &Graph, sizes: &[usize]) -> Result<Conversion> {
    let choices: Choices = (!sizes.is_empty())
        .then(|| ("n".into(), sizes.to_vec()))
        .into_iter()
        .collect();
    Conversion::new(&context(), graph, &choices, Precision::F16)
}

fn compare(graph: &Graph, x: &Array) -> Result<Comparison> {
    convert(graph, &[])?.compare(&context(), &[("x", x)])
}

fn refusal<T: std::fmt::Debug>(result: Result<T>) -> String {
    result.unwrap_err().to_string()
}

#[test]
fn int64_ports_become_int32_and_lookups_miss_the_engine() -> Result<()> {
    let graph = graph_of(Type::new(DataType::I64, [3]), |x| {
        let table = x.builder().constant(Array::new(
            &[4, 2],
            (0..8).map(|it| it as f32 / 3.0).collect(),
        )?)?;
        x.builder()
            .labeled("lookup", || table.gather(x, 0))?
            .tanh()?
            .tanh()
    });
    let signature = convert(&graph, &[])?.signatures().remove(0);
    assert_eq!(
        (signature.inputs[0].dtype, signature.outputs[0].dtype),
        ("int32", "fp32")
    );
    let comparison = compare(&graph, &Array::new(&[3], vec![3i64, 0, -2])?)?;
    assert!(
        comparison.outputs[0].difference.is_within(0.002)
            && comparison.outputs[0].difference.largest > 0.0
    );
    assert!(
        comparison
            .off_engine
            .iter()
            .any(|miss| miss.node == "gather [lookup]")
    );
    assert!(
        comparison
            .off_engine
            .iter()
            .all(|miss| !miss.mil_ops.contains(&"tanh".into()))
    );
    assert!(
        refusal(compare(&graph, &Array::new(&[3], vec![1i64 << 40, 0, 0])?))
            .contains("does not fit int32")
    );
    Ok(())
}

#[test]
fn an_overflow_names_its_op() -> Result<()> {
    let graph = graph_of(Type::f32([2]), |x| {
        x.builder().labeled("square", || x * x)?.tanh()
    });
    assert!(compare(&graph, &Array::new(&[2], vec![1f32, 255.0])?).is_ok());
    assert!(
        refusal(compare(&graph, &Array::new(&[2], vec![1f32, 300.0])?))
            .starts_with("mul [square] reaches 9.000e4")
    );
    Ok(())
}

#[test]
fn an_op_that_needs_the_cpu_is_named_and_refused() {
    let graph = graph_of(Type::i32([2]), |x| x.builder().labeled("hash", || x * x));
    assert!(refusal(convert(&graph, &[])).contains("mul [hash]: its integers may exceed"));
}

#[test]
fn named_dimensions_need_sizes_and_may_have_several() -> Result<()> {
    let ty = Type::f32([Dim::named("n", 16), 4.into()]);
    let graph = graph_of(ty.clone(), |x| x.relu());
    assert!(refusal(convert(&graph, &[])).contains(r#"["n"]"#));
    assert!(refusal(convert(&graph, &[17])).contains("1 to 16"));
    assert!(refusal(convert(&graph, &[2, 2])).contains("twice"));
    assert!(
        refusal(convert(&graph_of(Type::f32([1]), |x| x.relu()), &[2])).contains("no dimension")
    );

    let flexible = convert(&graph, &[1, 8])?;
    let rows = |count: usize| Array::new(&[count, 4], vec![1f32; 4 * count]).unwrap();
    assert!(flexible.is_flexible() && flexible.compare(&context(), &[("x", &rows(8))]).is_ok());
    assert!(refusal(flexible.compare(&context(), &[("x", &rows(3))])).contains("[3, 4]"));

    let several = convert(
        &graph_of(ty, |x| x * x.length_scalar(x.dims()[0].clone())?),
        &[2, 8],
    )?;
    let names: Vec<_> = several
        .signatures()
        .into_iter()
        .map(|signature| signature.function)
        .collect();
    assert_eq!(names, ["main_n_2", "main_n_8"]);
    assert_eq!(
        several.compare(&context(), &[("x", &rows(8))])?.outputs[0]
            .difference
            .largest,
        0.0
    );
    Ok(())
}

#[test]
fn only_a_package_is_ever_replaced() -> Result<()> {
    let (folder, conversion) = (
        tempfile::tempdir().unwrap(),
        convert(&graph_of(Type::f32([1]), |x| x.relu()), &[])?,
    );
    let [path, other] = ["a.mlpackage", "b.mlpackage"].map(|name| folder.path().join(name));
    conversion.write(&path)?;
    conversion.write(&path)?;
    assert!(refusal(Conversion::check_destination(&path, false)).contains("--force"));
    conversion.compile(&context(), &path.with_extension("mlmodelc"))?;
    fs::create_dir(&other).unwrap();
    assert!(refusal(conversion.write(&other)).contains("not a package"));
    assert!(refusal(conversion.write(&folder.path().join("c"))).contains(".mlpackage"));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 3);
    Ok(())
}
