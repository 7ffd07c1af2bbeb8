//! The declarations of globals, by the host and by images. Nothing here calls a driver.

mod declaration;
mod declarations;
mod element;
mod entry;
mod handle;
pub(crate) mod layout;
mod record;
pub(crate) mod statics;

pub(crate) use self::declaration::Storage;
pub use self::declaration::{Declaration, HostAccess};
pub(crate) use self::declarations::{Declarations, Observer, PERMANENT};
pub(crate) use self::element::ElementType;
pub(crate) use self::entry::{ImageDeclaration, InitialState, InitialValue, ValueOrigin};
pub use self::handle::Registry;
pub(crate) use self::record::GlobalRecord;
