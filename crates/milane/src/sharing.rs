//! One piece of memory under the tensors of two contexts, or under a tensor and your own code.

use crate::{Context, Error, Result, Role, Surface, Tensor, Type};

impl Tensor {
    /// The surface whose first bytes are this tensor's dense elements, and the type that they have
    /// there. Only a tensor that lives on Core ML or the Neural Engine has one.
    pub fn surface(&self) -> Result<(Surface, Type)> {
        let contents = self.0.contents.read();
        let (surface, dtype) = milane_apple::surface_of(&contents.buffer)?;
        Ok((surface, Type::new(dtype, &contents.shape)))
    }
}

impl Context {
    /// A tensor of this context over the memory of one from another, with no copy. What a dispatch
    /// writes through either is seen through both. Each has its own shape, and one that outgrows
    /// its capacity gets new memory.
    ///
    /// Both contexts must be Core ML or the Neural Engine, and keep the tensor in one type. The
    /// Neural Engine holds only tensors with a role other than [`Role::Plain`], always in float16.
    ///
    /// ```
    /// use milane::{Context, DataType, Device, Role, Type};
    ///
    /// let (gpu, ane) = (Context::new(Device::CoremlSim)?, Context::new(Device::AneSim)?);
    /// let cache = ane.tensor_as(Type::new(DataType::F16, [1, 16, 2, 64]), Role::Cache)?;
    /// gpu.share(&cache)?.write(&[1.5f32; 2048])?;
    /// assert_eq!(cache.read::<f32>()?, [1.5; 2048]);
    /// # Ok::<(), milane::Error>(())
    /// ```
    pub fn share(&self, tensor: &Tensor) -> Result<Tensor> {
        let (surface, stored) = tensor.surface()?;
        let shared = self.over(&surface, tensor.ty(), tensor.role(), tensor.0.is_writable)?;
        match shared.surface()?.1 {
            wanted if wanted == stored => Ok(shared),
            wanted => Err(Error::Type(format!(
                "one context keeps the tensor as {stored} and the other as {wanted}; give both the precision f16"
            ))),
        }
    }

    /// A tensor over the first bytes of `surface`, with no copy. They hold its dense elements: in
    /// float16 for a float tensor that is not [`Role::Plain`] at the precision f16, else as `ty`.
    pub fn tensor_over(&self, surface: &Surface, ty: Type, role: Role) -> Result<Tensor> {
        ty.validate()?;
        self.over(surface, ty.with_shape(ty.sizes()), role, true)
    }

    fn over(&self, surface: &Surface, ty: Type, role: Role, is_writable: bool) -> Result<Tensor> {
        ty.validate()?;
        let no_surfaces = || {
            Error::NotSupported(
                "only Core ML and the Neural Engine keep tensors in surfaces".into(),
            )
        };
        let buffer = milane_apple::tensor_over(
            self.0.accelerator.as_deref().ok_or_else(no_surfaces)?,
            surface,
            &ty,
            role,
        )?;
        Ok(Tensor::new(self.clone(), buffer, &ty, role, is_writable))
    }
}
