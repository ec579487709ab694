//! The memory of either backend's tensors, for the other backend or for the user's own code.

use std::any::Any;

use milane_graph::{Accelerator, Buffer, DataType, Error, Result, Role, Type};

use crate::{Surface, ane, coreml};

/// The surface whose first bytes are a tensor's dense elements, and the type that they have there.
pub fn surface_of(buffer: &Buffer) -> Result<(Surface, DataType)> {
    if let Ok(tensor) = coreml::Tensor::of(buffer) {
        return Ok((tensor.memory.clone(), tensor.ty.dtype));
    }
    let on_host = |_| {
        Error::NotSupported(
            "the tensor lies in the CPU's memory, not in a surface of Core ML or the Neural Engine"
                .into(),
        )
    };
    Ok((
        ane::Tensor::of(buffer)
            .map_err(on_host)?
            .dense_surface()?
            .clone(),
        DataType::F16,
    ))
}

/// A tensor of `device` whose dense elements are the first bytes of `surface`.
pub fn tensor_over(
    device: &dyn Accelerator,
    surface: &Surface,
    ty: &Type,
    role: Role,
) -> Result<Buffer> {
    let backend = device as &dyn Any;
    match (
        backend.downcast_ref::<coreml::CoreMl>(),
        backend.downcast_ref::<ane::Ane>(),
    ) {
        (Some(coreml), _) if device.holds(ty, role) => coreml.adopt(surface, ty, role),
        (_, Some(ane)) if device.holds(ty, role) => ane.adopt(surface, ty),
        _ => Err(Error::NotSupported(format!(
            "this device keeps {ty} with the role {role:?} in the CPU's memory, not in a surface"
        ))),
    }
}
