//! The images that stay loaded for as long as the application holds their module.

use std::any::Any;
use std::sync::{Arc, Weak};

use super::handles::{Context, Image};
use crate::sync::StaticMutex;

type Module = Weak<dyn Any + Send + Sync>;

static BOUND_IMAGES: StaticMutex<Vec<(Module, Image)>> = StaticMutex::new(Vec::new());

/// `image` holds one reference to `module`.
#[cfg(feature = "nvrtc")]
pub(crate) fn keep_bound_image(module: Module, image: Image) {
    BOUND_IMAGES.lock().push((module, image));
}

pub(crate) fn list_bound_images(context: &Context) -> Vec<Image> {
    let all = BOUND_IMAGES.lock();
    let used = all.iter().filter(|(module, _)| module.strong_count() > 1).map(|(_, image)| image);
    used.filter(|image| Arc::ptr_eq(image.get_context().state(), context.state()))
        .cloned()
        .collect()
}

/// Drops the images whose module the application has dropped, or whose context is closed. It does
/// not wait.
pub(crate) fn release_unused_images() {
    let is_unused = |(module, image): &mut (Module, Image)| {
        module.strong_count() <= 1 || image.get_context().state().driver.calls.check_open().is_err()
    };
    let unused: Vec<_> = BOUND_IMAGES.lock().extract_if(.., is_unused).collect();
    drop(unused);
}
