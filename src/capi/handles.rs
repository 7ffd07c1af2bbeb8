//! The opaque handles.

use crate::{Context, Event, Global, Image, Kernel, Queue, Registry, Snapshot};

/// A set of globals with distinct names.
pub struct dg_registry(pub Registry);

/// Names one global in every context of its registry. A queue picks the (device, context).
pub struct dg_global(pub Global);

/// An attached native context, with one instance of each global for each of its devices.
pub struct dg_context(pub Context);

/// A stream or command queue of a context.
pub struct dg_queue(pub Queue);

/// A point in a queue's work.
pub struct dg_event(pub Event);

/// A module that is loaded in a context, with the globals that it uses.
pub struct dg_image(pub Image);

/// The values of globals, by name, in host memory.
pub struct dg_snapshot(pub Snapshot);

/// A kernel of an image.
pub struct dg_kernel(pub Kernel);
