//! Tools to test this library, and a back end of your own under it.
//!
//! Implement [`Platform`] for the back end, and run the [`conformance`] suite on it.

mod adaptor;
mod audit;
pub mod conformance;
mod cuda;
mod faults;
#[doc(hidden)]
pub mod fixture;
mod host;
pub mod model;
#[cfg(feature = "opencl")]
mod opencl;
mod platform;
mod profile;
mod program;
mod stepped;

pub use self::adaptor::{Adapted, Adaptor, Call, Operation};
pub use self::audit::Audit;
pub use self::cuda::CudaPlatform;
pub use self::faults::Faults;
#[cfg(feature = "opencl")]
pub use self::opencl::OpenClPlatform;
pub use self::platform::{Graph, Native, Platform, Programmed, Stall};
pub use self::profile::HostPlatform;
pub use self::program::Program;
pub use self::stepped::SteppedPlatform;
