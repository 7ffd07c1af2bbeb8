//! Every attachment of the process that is not yet released. Values last because this list holds them.

use std::sync::Arc;

use super::state::ContextState;
use crate::sync::StaticMutex;

static ATTACHMENTS: StaticMutex<Vec<Arc<ContextState>>> = StaticMutex::new(Vec::new());

pub(super) fn list_attachments(
    is_included: impl Fn(&ContextState) -> bool,
) -> Vec<Arc<ContextState>> {
    ATTACHMENTS.lock().iter().filter(|state| is_included(state)).cloned().collect()
}

/// Adds `state` and returns true, unless an attachment that `conflicts` was added first.
pub(super) fn insert_attachment(
    state: &Arc<ContextState>,
    conflicts: impl Fn(&Arc<ContextState>) -> bool,
) -> bool {
    let mut attachments = ATTACHMENTS.lock();
    let is_first = !attachments.iter().any(conflicts);
    attachments.extend(is_first.then(|| state.clone()));
    is_first
}

pub(super) fn remove_attachment(state: &ContextState) {
    let mut attachments = ATTACHMENTS.lock();
    let index = attachments.iter().position(|each| std::ptr::eq(&**each, state));
    let removed = index.map(|index| attachments.swap_remove(index));
    drop(attachments);
    drop(removed);
}
