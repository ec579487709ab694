//! The real Neural Engine, reached through the private classes of `AppleNeuralEngine.framework`.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::driver::{Driver, Error};

#[cfg(all(feature = "private-api", any(target_vendor = "apple", objc_standin)))]
mod private;

/// The two sets of private classes that reach the engine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    /// The in-memory model class, which has the most reports of working.
    #[default]
    InMemory,
    /// The client class that the first one wraps, as a fallback.
    Client,
}

/// Opens this machine's Neural Engine, after checking that every class and method that `route`
/// needs exists and has the expected types.
#[cfg(all(feature = "private-api", any(target_vendor = "apple", objc_standin)))]
pub fn hardware(route: Route) -> Result<Arc<dyn Driver>, Error> {
    Ok(Arc::new(private::Engine::open(route)?))
}

/// Opens this machine's Neural Engine, which this build cannot do.
#[cfg(not(all(feature = "private-api", any(target_vendor = "apple", objc_standin))))]
pub fn hardware(_: Route) -> Result<Arc<dyn Driver>, Error> {
    Err(Error::Unavailable(if cfg!(target_vendor = "apple") {
        "this build leaves out the feature `private-api`".into()
    } else {
        format!(
            "it needs Apple silicon, and this system is {}",
            std::env::consts::OS
        )
    }))
}
