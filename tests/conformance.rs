//! The conformance suite, on the host back end in each of its forms and on CUDA.

use device_global::conformance_tests;
use device_global::testing::{CudaPlatform, HostPlatform};

conformance_tests!(host, HostPlatform::Plain);
conformance_tests!(host_like_cuda, HostPlatform::LikeCuda);
conformance_tests!(host_minimal, HostPlatform::Minimal);
conformance_tests!(cuda, CudaPlatform, #[ignore = "needs a CUDA GPU"]);
