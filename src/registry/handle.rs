//! The user's handle to a registry.

use std::sync::{Arc, LazyLock};

use super::declarations::Declarations;
use super::statics::default_declarations;
use crate::sync::fork::ParentOnly;

/// A set of globals with distinct names. Clones are the same registry.
///
/// Statics and plain `attach` calls use [`Registry::global`]. A registry of your own keeps its
/// names apart from every other's; attach contexts to it with
/// [`ContextBuilder::registry`](crate::ContextBuilder::registry). Once it and every handle of its
/// contexts are dropped, nothing can reach its values, and those contexts are torn down.
#[derive(Clone)]
pub struct Registry(ParentOnly<Arc<RegistryHandle>>);

/// Every handle of an attached context holds one, so after the last no value can be reached.
struct RegistryHandle(Arc<Declarations>);

impl Drop for RegistryHandle {
    fn drop(&mut self) {
        self.0.abandon_observers();
    }
}

impl Registry {
    pub(crate) fn from_declarations(declarations: Arc<Declarations>) -> Self {
        Self(ParentOnly::new(Arc::new(RegistryHandle(declarations))))
    }

    pub(crate) fn get_default() -> &'static Self {
        static DEFAULT: LazyLock<Registry> =
            LazyLock::new(|| Registry::from_declarations(default_declarations().clone()));
        &DEFAULT
    }

    #[inline]
    pub(crate) fn declarations(&self) -> &Arc<Declarations> {
        &self.0.0
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(self.declarations(), other.declarations())
    }
}
