//! What the model keeps beside each of the library's handles.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::expected::{GlobalId, InstanceId};
use super::model_inputs::{PROGRAMS, QUEUES};
use crate::testing::{Audit, Graph, Programmed};
use crate::{Context, ErrorKind, Event, Global, HookId, PendingRead, Queue, Result};

pub(super) struct Attachment {
    pub index: usize,
    /// What its handles give once it has ended.
    pub gone: Vec<ErrorKind>,
    /// Reads in progress, with the bytes that each must give.
    pub reads: VecDeque<(PendingRead<u8>, Vec<u8>)>,
    pub events: Vec<Event>,
    pub images: [Option<LoadedImage>; PROGRAMS],
    pub queues: [Option<Site>; QUEUES],
    pub services: Services,
    pub context: Context,
    pub audit: Audit,
}

/// The instance that each of some globals has.
pub(super) type Binding = Vec<(GlobalId, InstanceId)>;

#[derive(Clone)]
pub(super) struct LoadedImage {
    pub id: usize,
    pub programmed: Programmed,
    /// By the program's numbers.
    pub symbols: Vec<GlobalId>,
    pub is_loaded: bool,
    pub context: usize,
    pub allow_undeclared: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// A kernel, a graph, or a copy through a bare address.
    Unseen,
    Copy,
    Exclusive,
}

/// An access that may not have ended.
pub(super) struct Use {
    pub access: Access,
    pub context: usize,
    pub queue: usize,
    /// Without one, the queue is still there to record one.
    pub event: Option<Event>,
}

#[derive(Clone)]
pub(super) struct Handle {
    pub global: Global,
    pub id: GlobalId,
    pub registration: Option<usize>,
}

#[derive(Default)]
pub(super) struct Services {
    pub hooks: Vec<(usize, HookId)>,
    /// The most handles that were leased at once on each device.
    pub peaks: [usize; 2],
    pub log: Log,
}

/// What the callbacks have seen.
#[derive(Clone, Default)]
pub(super) struct Log(pub Arc<Mutex<Seen>>);

#[derive(Default)]
pub(super) struct Seen {
    /// The global that hooks read, and the device.
    pub probe: Option<(Global, usize)>,
    pub hooks: Vec<(usize, Result<Vec<u8>>)>,
    pub created: usize,
    pub destroyed: usize,
}

/// A byte of a global, and the way that work reaches it.
#[derive(Clone, Copy)]
pub(super) struct Location {
    pub id: GlobalId,
    pub offset: usize,
    pub kind: Kind,
    /// The image whose slot leads to it.
    pub image: Option<usize>,
}

#[derive(Clone)]
pub(super) enum Effect {
    Store(Location, Vec<u8>),
    Copy { to: Location, from: Location, len: usize },
    Add(Location, u32),
    Read(Location, usize),
}

/// Effects on the instances of one device.
#[derive(Default)]
pub(super) struct Bound {
    pub device: usize,
    /// For the locations that no slot leads to.
    pub direct: Binding,
    pub effects: Vec<Effect>,
}

pub(super) struct Recorded {
    pub graph: Box<dyn Graph>,
    pub bound: Bound,
    /// The instances that it retains.
    pub instances: Vec<InstanceId>,
}

/// A queue that a step works on.
#[derive(Clone)]
pub(super) struct Site {
    pub queue: Queue,
    pub id: usize,
    pub context: usize,
    pub device: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Access {
    pub instance: InstanceId,
    pub writes: bool,
    pub kind: Kind,
}
