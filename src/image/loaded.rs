//! What the library keeps of one image.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use hashbrown::{HashMap, HashSet};

use super::adopted::Ownership;
use super::binding::Binding;
use super::symbols::Symbols;
use crate::backend::driver::ActiveDriver;
use crate::error::{Result, error};
use crate::format::header::{DESCRIPTOR_SUFFIX, is_reserved_name};
use crate::format::symbol::{demangle, mangle, normalise};
use crate::instance::{Instance, InstanceSet};
use crate::limits;
use crate::memory::NativeModule;
use crate::queue::CommandEncoder;
use crate::registry::{Declarations, GlobalRecord};
use crate::sync::{Mutex, rank};

pub(crate) struct LoadedImage {
    pub id: u64,
    /// `None` once unloaded. Graphs and views hold the module itself.
    pub(super) module: Mutex<Option<Arc<NativeModule>>>,
    pub(super) ownership: Ownership,
    /// The globals that have slots, and then those listed as image scope.
    pub(super) records: Vec<Arc<GlobalRecord>>,
    pub(super) shared_count: usize,
    pub(super) allow_undeclared: bool,
    pub link_advice: &'static str,
    /// One for each device.
    pub(super) bindings: Box<[Binding]>,
    pub(super) variables: VariableList,
    /// The variables that have been asked for, by symbol.
    pub(super) found_variables: Mutex<HashMap<Arc<str>, Arc<GlobalRecord>>, rank::Variables>,
    /// Its kernels are launched with no prepare, so its instances cannot be removed.
    pub(super) is_always_bound: AtomicBool,
}

/// A variable's symbol, and its size if the manifest states it.
type ListedSymbol = (Box<str>, Option<usize>);

/// What the manifest says of the module's own variables.
#[derive(Default)]
pub(super) struct VariableList {
    /// By source name and by symbol; `None` if the name is ambiguous.
    pub symbols: HashMap<Box<str>, Option<ListedSymbol>>,
    /// The discovered names, which no shared global may have.
    pub discovered_names: Vec<Box<str>>,
    /// The module has no other variables.
    pub is_complete: bool,
    /// The replicas of constants.
    pub replica_symbols: HashSet<Box<str>>,
}

/// A variable that lives in its module. It has a record that no name finds, so that it has a table
/// entry like any other global, and two images' variables of one name stay apart.
#[derive(Clone)]
pub(crate) struct ModuleVariable {
    pub image: Arc<LoadedImage>,
    pub record: Arc<GlobalRecord>,
    symbol: Arc<str>,
}

impl LoadedImage {
    pub fn get_module(&self) -> Result<Arc<NativeModule>> {
        self.module.lock().clone().ok_or_else(|| error!(Unloaded, "the image has been unloaded"))
    }

    pub fn shared_globals(&self) -> &[Arc<GlobalRecord>] {
        &self.records[..self.shared_count]
    }

    /// Whether a launch needs no preparation. The answer holds during the caller's call.
    #[inline(always)]
    pub fn is_ready(&self, device: usize) -> bool {
        self.bindings[device].is_ready()
    }

    /// Returns the size of a symbol, if the module has it and the driver tells.
    pub fn get_symbol_size(&self, driver: ActiveDriver<'_>, symbol: &str) -> Result<Option<usize>> {
        let found = Symbols { driver, module: &*self.get_module()?, device: 0 }.find(symbol)?;
        Ok(found.and_then(|symbol| symbol.size))
    }

    pub fn find_variable(
        self: &Arc<Self>,
        driver: ActiveDriver<'_>,
        declarations: &Declarations,
        name: &str,
    ) -> Result<Option<ModuleVariable>> {
        limits::check_name(name)?;
        let mut found_variables = self.found_variables.lock();
        let symbols = Symbols { driver, module: &*self.get_module()?, device: 0 };
        let (symbol, listed_size) = match self.variables.symbols.get(&*normalise(name)) {
            Some(Some((symbol, size))) => ((**symbol).into(), *size),
            Some(None) => {
                return Err(error!(
                    Ambiguous,
                    "the module has several variables of this name; use a symbol"
                ));
            }
            None => (mangle(name), None),
        };
        let create = |symbol, record| Some(ModuleVariable { image: self.clone(), record, symbol });
        if let Some((symbol, record)) = found_variables.get_key_value(&*symbol) {
            return Ok(create(symbol.clone(), record.clone()));
        }
        let size = match listed_size {
            Some(size) => size,
            None => {
                let Some(found) = symbols.find(&symbol)? else { return Ok(None) };
                // A copy to a slot would send kernels to any address.
                let source_name = demangle(&symbol);
                if is_reserved_name(&source_name)
                    || self.bindings[0].layout.has_slot_at(found.address)
                    || self.variables.replica_symbols.contains(&*symbol)
                    || symbols
                        .find(&mangle(&format!("{source_name}{DESCRIPTOR_SUFFIX}")))?
                        .is_some()
                {
                    return Ok(None);
                }
                let advice =
                    "the driver does not tell its size; list it with Manifest::image_scope";
                found.size.ok_or_else(|| error!(Unsupported, "{advice}"))?
            }
        };
        let (symbol, record) =
            (Arc::<str>::from(symbol), declarations.register_variable(name, size)?);
        found_variables.insert(symbol.clone(), record.clone());
        Ok(create(symbol, record))
    }
}

impl ModuleVariable {
    /// Finds the variable on the encoder's device. During a capture, the graph retains the module.
    pub fn locate<'a>(
        &self,
        instances: &'a InstanceSet,
        encoder: &mut CommandEncoder<'_>,
    ) -> Result<(Instance<'a>, Arc<NativeModule>)> {
        let (device, module) = (encoder.device(), self.image.get_module()?);
        let instance = match instances.find_ready(device, &self.record) {
            Some(instance) => instance,
            None => {
                let symbols = Symbols { driver: encoder.driver(), module: &module, device };
                instances.insert_variable(
                    device,
                    &self.record,
                    symbols.require(&self.symbol, self.record.size)?,
                )?
            }
        };
        if encoder.is_capturing() {
            encoder.retain(module.clone(), 0)?;
        }
        Ok((instance, module))
    }
}
