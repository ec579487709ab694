//! One tensor's memory under both Apple backends.

use milane::{Builder, Context, Device, Options, Precision, Result, Role, Surface, Type, f16};

use crate::coreml;

/// Large enough that a product is worth a dispatch.
const SIZE: usize = 768;

fn contexts(precision: Precision) -> (Context, Context) {
    let options = Options {
        precision,
        ..coreml::options("")
    };
    let ane = Options {
        device: Device::AneSim,
        precision: Precision::F16,
        ..options.clone()
    };
    (Context::new(options).unwrap(), Context::new(ane).unwrap())
}

/// Runs `y = x · xᵀ` on the device, with both ports in its own memory.
fn square(context: &Context, x: &milane::Tensor, y: &milane::Tensor) -> Result<()> {
    let builder = Builder::new();
    let input = builder.input_as("x", x.ty(), Role::Activation)?;
    let executable = context.build(&builder.build_as([(
        "y",
        input.matmul_transposed(input)?,
        Role::Activation,
    )])?)?;
    let explanation = executable.explain(&[])?;
    assert!(explanation.is_all_on_device(), "{explanation}");
    executable.dispatch(&[x], &[y], &[])
}

#[test]
fn each_backend_reads_what_the_other_wrote() -> Result<()> {
    let (gpu, ane) = contexts(Precision::F16);
    for (first, second) in [(&gpu, &ane), (&ane, &gpu)] {
        let [x, y] = [(); 2].map(|()| {
            first
                .tensor_as(Type::f32([SIZE, SIZE]), Role::Activation)
                .unwrap()
        });
        let (shared, z) = (
            second.share(&y)?,
            second.tensor_as(y.ty(), Role::Activation)?,
        );
        x.write(&vec![1f32 / 32.0; SIZE * SIZE])?;
        square(first, &x, &y)?;
        square(second, &shared, &z)?;
        assert_eq!(
            (z.read::<f32>()?, shared.surface()?.0),
            (vec![432.0; SIZE * SIZE], y.surface()?.0)
        );
    }
    assert_eq!(gpu.coreml().unwrap().statistics().bytes_copied, 0);
    Ok(())
}

#[test]
fn a_tensor_can_be_made_over_the_users_surface() -> Result<()> {
    let (gpu, surface) = (contexts(Precision::F16).0, Surface::new(64).unwrap());
    surface.write()[2..4].copy_from_slice(&f16::ONE.to_le_bytes());
    assert_eq!(
        gpu.tensor_over(&surface, Type::f32([3]), Role::Cache)?
            .read::<f32>()?,
        [0.0, 1.0, 0.0]
    );
    Ok(())
}

#[test]
fn what_cannot_be_shared_says_why() -> Result<()> {
    let ((gpu, ane), cpu) = (contexts(Precision::F32), Context::new(Device::Cpu)?);
    let (ty, page) = (Type::f32([64, 64]), Surface::new(1).unwrap());
    let cache = ane.tensor_as(ty.clone(), Role::Cache)?;
    let x = gpu.tensor_as(ty.clone(), Role::Activation)?;
    let refusals = [
        (gpu.share(&cache).err(), "precision f16"),
        (
            cpu.share(&cache).err(),
            "only Core ML and the Neural Engine",
        ),
        (gpu.share(&ane.tensor(ty.clone())?).err(), "CPU's memory"),
        (ane.share(&gpu.tensor(ty.clone())?).err(), "role Plain"),
        (
            gpu.share(&ane.tensor_as(Type::f32([3, 1000]), Role::Cache)?)
                .err(),
            "pads",
        ),
        (
            ane.tensor_over(&page, ty.clone(), Role::Cache).err(),
            "65536 bytes",
        ),
        (
            gpu.tensor_over(&page, Type::f32([65, 64]), Role::Plain)
                .err(),
            "does not fit",
        ),
        (square(&gpu, &x, &gpu.share(&x)?).err(), "shares its memory"),
    ];
    for (error, words) in refusals {
        let message = error.map(|error| error.to_string()).unwrap_or_default();
        assert!(message.contains(words), "{message:?} lacks {words:?}");
    }
    Ok(())
}
